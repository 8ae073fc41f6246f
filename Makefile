# make          builds ./train_gpt and ./test_gpt
#
# These first install whatever they need that is missing:
# make run      trains a tiny model and prints a sample
# make install  copies the binary and the manual to PREFIX: /usr/local for root, and otherwise ~/.local
# make dist     packs the same, built for every card, into a tarball in build/
# make test     runs every test that this machine can
# make bench    times the GPU beside PyTorch
# make lint     runs the linters
#
# CUDA=0        builds for the CPU alone, as happens without nvcc
# ARCHS=90a     builds for these cards; by default the ones present, or else `all`
# TESTS=ops     puts only dev/tests/ops*_test.cpp into build/unit_tests

VERSION := 0.3
COMMIT := $(or $(shell test -e .git && git describe --always --dirty --exclude=\* 2>/dev/null),unknown)
PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/train_gpt
FETCHED := $(CACHE)/nvcc-13.5/nvidia/cu13

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(NVCC),1,0)
ALL_ARCHS := 80 86 89 90a 100 120
PRESENT_ARCHS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                   | sed -n 's/^9\.0$$/90a/p; s/^\(8\|1[0-9]\)\.\([0-9]\)$$/\1\2/p' | sort -u)
ARCHS ?= $(if $(filter dist,$(MAKECMDGOALS)),all,$(or $(PRESENT_ARCHS),all))
override ARCHS := $(ARCHS:all=$(ALL_ARCHS))
CCACHE := $(shell command -v ccache)

# The OpenMP build of OpenBLAS shares our threads, where the default one would compete with them.
MULTIARCH := $(shell $(CXX) -print-multiarch 2>/dev/null)
BLAS := $(MULTIARCH)/openblas-openmp
HOST_FLAGS := -std=c++23 -I. -isystem /usr/include/$(BLAS) -fopenmp -Wall -Wextra -Wno-missing-field-initializers
OPTIMIZE := -O2
# Small libraries are linked statically where they can be, so that a binary needs little on another machine.
LIBS := -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL \
        -L/usr/lib/$(BLAS) -Wl,-rpath,/usr/lib/$(BLAS) -lopenblas \
        $(foreach name,utf8proc zstd z,$(or $(wildcard /usr/lib/$(MULTIARCH)/lib$(name).a),-l$(name)))

objects = $(patsubst %,build/%.o,$(basename $(1)))
LIBRARY := $(call objects,$(filter-out kernels/no_cuda.cpp,$(sort $(shell find gpt kernels -name '*.cpp'))))

ifeq ($(CUDA),1)
    CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)
    # An older Toolkit's nvcc refuses GCC 16 and C++23. Its libraries still serve, under a fetched compiler.
    NVCC_IS_NEW := $(shell $(NVCC) --version | grep -E 'release (13\.([5-9]|1[0-9])|1[4-9])')
    CUDA_COMPILER := $(if $(NVCC_IS_NEW),$(NVCC),$(FETCHED)/bin/nvcc)
    CUDA_BUILD := build/sm$(subst $() ,,$(ARCHS:%=_%))
    # The plain PTX lets cards that are newer than this build run the portable kernels.
    GENCODE := $(foreach arch,$(ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
               $(if $(filter-out $(ARCHS),$(ALL_ARCHS)),,-gencode=arch=compute_90,code=compute_90)
    CUDA_FLAGS := -std=c++23 -ccbin $(CXX) -I. -isystem $(CUDA_HOME)/include -O3 -lineinfo \
                  --expt-relaxed-constexpr -Xfatbin=-compress-all $(GENCODE)
    LIBRARY += $(patsubst kernels/cuda/%.cu,$(CUDA_BUILD)/%.o,$(wildcard kernels/cuda/*.cu))
    # The runtime must be the compiler's own.
    LIBS += $(addprefix -L$(dir $(CUDA_COMPILER))../,lib64 lib) -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 \
            -lcublasLt -lnccl -lcudart_static -ldl -lrt
else
    LIBRARY += build/kernels/no_cuda.o
endif

TEST_OBJECTS := $(call objects,$(wildcard $(foreach name,$(or $(TESTS),*),dev/tests/$(name)*_test.cpp)) \
                               $(filter-out %_test.cpp,$(wildcard dev/tests/*.cpp)))
BENCH_OBJECTS := $(call objects,$(wildcard dev/bench*.cpp dev/bench/*.cpp))

# Each other dev/NAME.cpp is a program of its own, build/NAME.
TOOLS := $(patsubst dev/%.cpp,build/%,$(filter-out dev/bench%,$(wildcard dev/*.cpp)))

.PHONY: all binary run install dist test bench lint clean always
all: train_gpt test_gpt

train_gpt: build/train_gpt.o
test_gpt: build/test_gpt.o
build/bench: $(BENCH_OBJECTS)
$(TOOLS): build/%: build/dev/%.o
build/unit_tests: $(TEST_OBJECTS)
test_gpt build/unit_tests: TEST_LIBS := -lgmock -lgtest_main -lgtest
train_gpt test_gpt build/bench build/unit_tests $(TOOLS): $(LIBRARY) build/linked
	$(CXX) -fopenmp -Wl,--gc-sections,--as-needed $(LDFLAGS) $(filter %.o,$^) $(TEST_LIBS) $(LIBS) -o $@
ifneq ($(CUDA),1)
	@echo "$@ is built for the CPU only: $(if $(NVCC),CUDA=0,nvcc was not found)"
endif

# These change only when what they record does, so that another compiler, CUDA, ARCHS or TESTS builds again.
record = @mkdir -p build; echo $(1) | cmp -s - $@ || echo $(1) > $@
VERSION_FLAGS := -DVERSION='"$(VERSION)"' -DCOMMIT='"$(COMMIT)"' -DARCHS='"$(if $(filter 1,$(CUDA)),$(ARCHS))"'
build/linked: always
	$(call record,$(LIBRARY) $(TEST_OBJECTS))
build/compiler: always
	@[ "$$($(CXX) -dumpversion | cut -d. -f1)" -ge 16 ] \
	    || { echo "train_gpt needs GCC 16 or later; put it on the PATH, or name it as in make CXX=g++-16" >&2; false; }
	$(call record,$(shell $(CXX) -dumpfullversion))
build/version: always
	$(call record,$(VERSION_FLAGS))
build/gpt/train/version.o: build/version
build/gpt/train/version.o: HOST_FLAGS += $(VERSION_FLAGS)

build/dev/tests/%.o: OPTIMIZE := -O1
build/kernels/cpu/%.o build/gpt/model/sampler.o: OPTIMIZE := -O3 -fno-math-errno -fno-trapping-math
# Without fused multiply-adds, a loop's vector body and its scalar tail round alike wherever a range is split.
build/kernels/cpu/optimizer.o: HOST_FLAGS += -ffp-contract=off

COMPILE = $(CCACHE) $(CXX) $(HOST_FLAGS) $(OPTIMIZE) $(CXXFLAGS) -ffunction-sections -MMD -MP -c
build/%.o: %.cpp build/compiler
	@mkdir -p $(@D)
	$(COMPILE) $< -o $@

# The two main files hold no device code.
build/%.o: %.cu build/compiler
	@mkdir -p $(@D)
	$(COMPILE) -x c++ $< -o $@

$(CUDA_BUILD)/%.o: kernels/cuda/%.cu build/compiler $(CUDA_COMPILER)
	@mkdir -p $(@D)
	$(CCACHE) $(CUDA_COMPILER) $(CUDA_FLAGS) $(NVCCFLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(FETCHED)/bin/nvcc:
	scripts/setup.sh nvcc $(FETCHED:/nvidia/cu13=)

# These build in a second make, which sees the libraries that set-up may just have installed.
SETUP = @CUDA=$(CUDA) CUDA_HOME=$(CUDA_HOME) scripts/setup.sh
BUILD = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
IN_VENV = @PATH="$(CACHE)/venv/bin:$$PATH"

binary:
	$(SETUP) build
	@$(MAKE) $(BUILD) ARCHS="$(ARCHS)" train_gpt

run: binary
	rm -rf build/demo
	./train_gpt --model tiny --train gpt --steps 600 --out build/demo
	./train_gpt sample --model build/demo/model --prompt 'for (' --tokens 300

define install_in
	install -Ds train_gpt "$(1)/bin/train_gpt"
	install -Dm644 -t "$(1)/share/doc/train_gpt" README.md CHANGELOG.md
	install -Dm644 -t "$(1)/share/doc/train_gpt/docs" docs/*
endef

install: binary
	$(call install_in,$(DESTDIR)$(PREFIX))

DIST := train_gpt-$(VERSION)-linux-$(shell uname -m)$(if $(filter 1,$(CUDA)),,-cpu)
dist: binary
	rm -rf build/$(DIST)
	$(call install_in,build/$(DIST))
	tar -C build --owner=0 --group=0 -czf build/$(DIST).tar.gz $(DIST)

test:
	$(SETUP) test
	@$(MAKE) $(BUILD) all build/unit_tests build/reference build/bench $(TOOLS)
	$(IN_VENV) python dev/run_tests.py

bench:
	$(SETUP) test
	@$(MAKE) $(BUILD) train_gpt build/bench
	$(IN_VENV) python dev/bench.py

# PyTorch's results, which test_gpt reads.
build/reference: dev/reference.py dev/requirements.txt
	rm -rf $@
	$(IN_VENV) python dev/reference.py $@ || { rm -rf $@; false; }

lint:
	$(SETUP) lint
	$(IN_VENV) dev/lint.sh $(HOST_FLAGS)

clean:
	rm -rf build train_gpt test_gpt

-include $(shell find build -name '*.d' 2>/dev/null)
