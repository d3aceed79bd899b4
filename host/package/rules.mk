# make install, uninstall and dist.

version_part = $(shell sed -n 's/^.define WB_VERSION_$(1) //p' include/warpbell/types.h)
SOVERSION := $(call version_part,MAJOR)
VERSION := $(SOVERSION).$(call version_part,MINOR).$(call version_part,PATCH)

# The GNU spellings work too.
PREFIX ?= $(or $(prefix),/usr/local)
BINDIR ?= $(or $(bindir),$(PREFIX)/bin)
LIBDIR ?= $(or $(libdir),$(PREFIX)/lib)
INCLUDEDIR ?= $(or $(includedir),$(PREFIX)/include)

.PHONY: install uninstall dist

quoted = '$(subst ','\'',$(1))'
INSTALL_SETTINGS := BUILD DESTDIR PREFIX BINDIR LIBDIR INCLUDEDIR VERSION SOVERSION CUDA CUDART

install: $(HEADERS) $(SHARED) $(STATIC) $(MOE_SHARED) $(MOE_STATIC) $(COMMANDS)

install uninstall:
	@$(foreach name,$(INSTALL_SETTINGS),$(name)=$(call quoted,$($(name)))) \
	    sh host/package/install.sh $@ $(HEADERS:$(BUILD)/include/%=%)

dist:
	@sh host/package/dist.sh warpbell-$(VERSION) $(BUILD)
