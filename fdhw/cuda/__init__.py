"""Drive NVIDIA GPUs through libcudart 12 or 13.

For a backend, with ``device`` from ``Device.acquire(choice)``:

* **Current device.** ``with device.current():`` around another library's calls. It restores the
  caller's device, and costs one native call per thread where only one GPU is visible. Use
  ``device.setting_up()`` instead around a build or a load, and start no capture while
  ``device.gpu.setups`` has an item.
* **Stream.** ``Stream(device)`` is a new one, ``Stream(device, borrow)`` someone else's. Pass
  ``stream.handle`` to TensorRT or to ``torch.cuda.ExternalStream``. ``close()`` waits for it.
* **Ordering.** Enqueue foreign work inside ``with stream.using(reads=inputs, writes=results):``,
  or between ``stream.before(inputs, results)`` and ``stream.after(inputs, results)``, which
  check nothing. Then ``numpy()``, exports, other streams and reuse after a free are all ordered.
* **Results.** ``stream.empty(shape, dtype)`` takes from the cache with no native call.
  ``device.new_host_array(shape, dtype)`` is a numpy result, pinned when that pays.
* **Copies.** ``stream.copy(target, source)`` is checked, ordered and asynchronous. The hot paths
  take a device address, such as a torch tensor's ``data_ptr()``, and neither check nor order:
  ``stream.enqueue_upload(ptr, array)``, ``stream.enqueue_download(array, ptr)`` and
  ``stream.enqueue_copy(target_ptr, source_ptr, nbytes)``. Call them with the device current.
* **Pinned memory.** ``device.pinned(shape, dtype)`` is a numpy array. The hot paths can be
  captured on one. ``device.buffer(dtype, pinned=True)`` is resizable.
* **Graphs.** ``with stream.capture() as graph:``, then ``graph.launch()`` or, for one launch and
  one wait, ``graph.run()``. Both take another stream. A failed capture raises ``DriverError``
  and leaves the stream usable. Where a stream is borrowed, capture on a new one instead: it may
  be the default stream, or in use by another thread. A graph keeps alive and orders the arrays
  that ``using`` and ``copy`` saw, and knows nothing of raw addresses. Put another library's
  capture inside ``with device.gpu.capturing():``.
* **Full memory.** When another library runs out, call ``device.empty_cache()`` and try again.
"""

from fdhw.cuda.arrays import CudaArray as DeviceArray
from fdhw.cuda.device import Device
from fdhw.cuda.discovery import asarray, devices
from fdhw.cuda.graphs import Graph
from fdhw.cuda.streams import Event, Stream

__all__ = ["Device", "DeviceArray", "Event", "Graph", "Stream", "asarray", "devices"]
