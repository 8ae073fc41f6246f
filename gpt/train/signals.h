// Lets SIGTERM and Ctrl-C end a run between steps.
#pragma once

// From now on they only ask. Ctrl-C again, a moment later, still ends the process at once.
void catch_stop_signals();

bool stop_requested();
