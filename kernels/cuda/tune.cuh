#pragma once
#include <cstdlib>
inline int tune(const char* name) { const char* v = getenv(name); return v ? atoi(v) : 0; }
