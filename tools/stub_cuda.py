"""A libcuda that does nothing, so that Triton's real launcher runs without a GPU.

Loading it cannot be undone: use it in a process of its own, and never beside a real driver.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import driver as nvidia

from tools.offline import OfflineDriver

_SOURCE = """
#include <string.h>
typedef unsigned long long u64;
struct attribute { u64 id; int value, rest[15]; };
struct config { unsigned grid[3], block[3], shared; u64 stream; struct attribute *each; int n; };

/* Set wanted and sizes to have the next launch's parameters, then its config, copied to seen. */
int wanted, sizes[128];
u64 seen[160], launches;

/* Set this to have launches executed. */
void (*execute)(void *function, unsigned blocks, unsigned threads, unsigned shared, void **);

int cuLaunchKernelEx(const struct config *config, void *function, void **parameters, void *extra) {
  for (int i = 0; i < wanted; i++) seen[i] = 0, memcpy(seen + i, parameters[i], sizes[i]);
  if (wanted) {
    u64 *next = seen + wanted;
    for (int i = 0; i < 3; i++) *next++ = config->grid[i], *next++ = config->block[i];
    *next++ = config->shared, *next++ = config->stream, *next++ = (u64)function;
    *next++ = config->n;
    for (int i = 0; i < config->n; i++)
      *next++ = (unsigned)config->each[i].id, *next++ = config->each[i].value;
  }
  wanted = 0, launches++;
  if (execute) execute(function, config->grid[0], config->block[0], config->shared, parameters);
  return 0;
}
int cuPointerGetAttribute(u64 *address, int which, u64 pointer) { *address = pointer; return 0; }
int cuCtxGetCurrent(u64 *context) { *context = 1; return 0; }
int cuModuleLoadData(u64 *module, void *image) { *module = 1; return 0; }
int cuModuleGetFunction(u64 *function, u64 module, char *name) { *function = 1; return 0; }
int cuFuncGetAttribute(int *value, int which, u64 function) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 232448; return 0; }
"""


class StubDriver(OfflineDriver):
    def __init__(self) -> None:
        super().__init__(90)
        self._folder = tempfile.TemporaryDirectory()
        self.library = _build(Path(self._folder.name))
        triton.knobs.nvidia.libcuda_path = self._folder.name
        self.utils = nvidia.CudaUtils()

    def get_current_device(self) -> int:
        return 0

    def launcher_cls(self, source: object, metadata: object) -> Any:
        return nvidia.CudaLauncher(source, metadata)


def _build(folder: Path) -> ctypes.CDLL:
    users = "".join(file.read_text() for file in Path(nvidia.__file__).parent.glob("driver.*"))
    names = set(re.findall(r"\bcu[A-Z]\w+", users)) - set(re.findall(r"\bcu[A-Z]\w+", _SOURCE))
    names |= {f"{name}_v2" for name in names}
    source, library = folder / "stub.c", folder / "libcuda.so.1"
    source.write_text(_SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in names))
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source],
        check=True,
    )
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
