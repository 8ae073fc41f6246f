#pragma once

#include <iosfwd>

// The answer to --version: what this binary was built from and for, and the GPUs that it finds.
void print_version(std::ostream& out);
