"""`distrt doctor --devices` on GPUs. The stand-in shows that it runs, and has no real speeds."""

import pytest

import distrt as flow
from distrt._planning import device_file, measure
from distrt._planning.devices import hardware_for


@pytest.mark.mpi
def test_a_measured_gpu_is_the_entry_for_that_gpu(cuda, tmp_path):
    effort = measure.Effort(side=32, nbytes=1 << 12, seconds=0)
    measured = measure.measure("cuda", effort, [0] * flow.env.get_world_size())
    device_file.save(path := tmp_path / "devices.toml", measured)
    gpu = flow.cuda.get_device_properties()
    hardware = hardware_for("cuda", gpu.name, path)
    assert hardware.gpu and hardware.default and hardware.packing_gb_per_s is None
    assert hardware.tf32_tflops == measured.values["tf32_tflops"][0]
    assert hardware.memory_bytes == pytest.approx(gpu.total_memory, rel=0.01)
    assert flow.get_float32_matmul_precision() == "highest"
