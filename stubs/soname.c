/* A library with a vendor's soname and nothing in it, which depends on the stub that has the symbols.
 * Loading it makes that stub the process's own. */
#include "core/core.h"

__attribute__((constructor)) static void start(void) { stub_serve_process(stub_instance()); }

__attribute__((destructor)) static void stop(void) { stub_audit(stub_instance()); }
