"""Drive NVIDIA GPUs through libcudart 12 or 13.

Beyond what docs/cuda.md offers to scripts, a backend uses these:

- To call another library: ``with device.current():``, or ``with device.setting_up():`` around a
  build or a load. Start no capture while ``device.gpu.setups`` has an item, and put another
  library's inside ``with device.gpu.capturing():``.
- To order work with no checks: ``stream.before(reads, writes)``, the work, and
  ``stream.after(reads, writes)``.
- To copy by address, unchecked and unordered, with the device current:
  ``stream.enqueue_upload(ptr, array)``, ``enqueue_download(array, ptr)`` and
  ``enqueue_copy(target, source, nbytes)``.
- To make results: ``stream.empty(shape, dtype)`` and ``device.new_host_array(shape, dtype)``.
- To capture: a new stream if its own ``is_borrowed``, since that may be the default stream or in
  use by another thread. A graph knows nothing of raw addresses.
- To recover when another library runs out of memory: ``device.empty_cache()``.
"""

from fdhw.cuda.arrays import CudaArray as DeviceArray
from fdhw.cuda.device import Device
from fdhw.cuda.discovery import asarray, devices
from fdhw.cuda.graphs import Graph
from fdhw.cuda.streams import Event, Stream

__all__ = ["Device", "DeviceArray", "Event", "Graph", "Stream", "asarray", "devices"]
