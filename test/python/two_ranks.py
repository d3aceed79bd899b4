"""An exchange that needs only the installed package and NumPy."""

import sys
from pathlib import Path

import numpy
import warpbell

assert Path(warpbell.__file__).is_relative_to(Path(sys.prefix).resolve())
assert Path(warpbell.get_include(), "warpbell/device.h").is_file()

with warpbell.Communicator(device="cpu") as comm:
    assert comm.nranks == 2
    other = 1 - comm.rank
    buffer = comm.alloc(3072)
    words = numpy.from_dlpack(buffer).view(numpy.int32)
    words[256:512] = 7 + comm.rank
    comm.put_signal(other, buffer.at(2048), buffer.at(1024), 1024, buffer.at(0))
    comm.wait(other, buffer.at(0))
    comm.check()
    assert (words[512:] == 7 + other).all()
    comm.barrier()
    print(f"Rank {comm.rank} has its neighbour's data.")
