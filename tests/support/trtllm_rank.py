"""Stands for `trtllm-llmapi-launch`: it joins real MPI, and then runs the simulator's engine."""

import ctypes
import os
import runpy
import sys

mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)


def handle(name):
    return ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))


rank, total = ctypes.c_int(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(handle("comm_world"), ctypes.byref(rank))
mpi.MPI_Allreduce(
    ctypes.byref(ctypes.c_int(1)),
    ctypes.byref(total),
    1,
    *map(handle, ("int", "op_sum", "comm_world")),
)
gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
os.write(1, f"rank {rank.value} of {total.value} is pid {os.getpid()}, with GPUs {gpus}\n".encode())
sys.argv[0] = "trtllm"
sys.argv.insert(0, "simulator")
runpy.run_module("orchestrator.node.simulator", run_name="__main__")
