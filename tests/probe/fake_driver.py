import subprocess
from pathlib import Path


def build_driver(folder):
    """Stand-ins for the NVIDIA driver's two libraries, for LD_LIBRARY_PATH."""
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder
