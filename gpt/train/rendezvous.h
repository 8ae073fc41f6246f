#pragma once

#include "gpt/train/links.h"

// Links rank 0 with every other rank of this job and of no other, or fails by the deadline, naming who is
// absent.
void meet(const Place& place, Links& links);
