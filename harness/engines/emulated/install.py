"""Install vLLM and vllm-ascend over the emulated device, in the user's cache.

One large environment holds a vLLM release and torch. A small one on top of it
links to a vllm-ascend tree, so a checkout is used in place and nothing is written into it.
"""

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from packaging.version import Version

from harness import cache
from harness.engines import environments
from harness.engines.ascend.installation import checkout_root
from harness.engines.ascend.release import named_release, release_data
from harness.engines.emulated.sources import PluginTree, unpack_release
from harness.errors import HarnessError
from harness.files import EMULATOR_PATH, cache_folder
from harness.models.download import check_disk_space
from harness.terminal import Progress

_DEVICE_SOURCE = EMULATOR_PATH / "device.cpp"
_DISK_BYTES = 8 * 10**9  # with PyPI's torch, which brings CUDA libraries
_NO_TRITON = "triton; sys_platform == 'never'\n"  # vllm-ascend would take CUDA's Triton for its own


class Emulator:
    """The installation for one `--release`: a version, a checkout, or None for the default."""

    def __init__(self, release: str | None) -> None:
        self.setup_command = "npu-matrix setup-emulator" + (f" --release {release}" if release else "")
        self._version: str | None = None
        if release and Path(release).expanduser().is_dir():
            self.tree = PluginTree(checkout_root(Path(release).expanduser().resolve()))
        else:
            named = named_release(release or release_data().assumed)
            named.check_supported()
            self._version = str(named.version)
            self.tree = PluginTree(_folder(f"vllm_ascend-{self._version}"))

    def install(self, progress: Progress) -> None:
        environments.check_host("The emulator", needs_numa=False)
        if version := self._version:
            cache.build_once(self.tree.root, lambda: self._download(version, progress), progress)
        environments.forget_if_broken(self._base)
        cache.build_once(self._base, lambda: self._build_base(progress), progress)
        cache.build_once(self._device, lambda: self._compile_device(progress), progress)

    def is_installed(self) -> bool:
        if self._version and not cache.is_built(self.tree.root):
            return False
        is_built = cache.is_built(self._base) and cache.is_built(self._device)
        return is_built and self.base_python.exists()

    @property
    def base_python(self) -> Path:
        """Return the interpreter that has torch and transformers, and no device."""
        return self._base / "bin" / "python"

    def python(self) -> Path:
        """Return the engine's interpreter. It follows the tree's present version and entry points."""
        facts = (
            self.tree.root,
            self.tree.version(),
            self.tree.entry_points(),
            self._base,
            self._device,
            EMULATOR_PATH,
        )
        folder = _folder(f"engine-{_digest(repr(facts).encode())}")
        cache.build_once(folder, lambda: self._link(folder), lambda _: None)
        return folder / "bin" / "python"

    @property
    def _lock(self) -> Path:
        """Return the newest lock that is not newer than the tree's vLLM."""
        locks = {
            Version(file.stem.removeprefix("vllm-")): file for file in Path(__file__).parent.glob("*.lock")
        }
        wanted = Version(self.tree.vllm_version())
        return locks[max((version for version in locks if version <= wanted), default=min(locks))]

    @property
    def _base(self) -> Path:
        return _folder(f"vllm-{self.tree.vllm_version()}-{_digest(self._lock.read_bytes())}")

    @property
    def _device(self) -> Path:
        return _folder(f"device-{self._pin('torch')}-{_digest(_DEVICE_SOURCE.read_bytes())}")

    def _pin(self, package: str) -> str:
        return str(re.findall(rf"^{package}==(.*)", self._lock.read_text(), re.MULTILINE)[0])

    def _download(self, version: str, progress: Progress) -> None:
        progress(f"downloading the source of vllm-ascend {version}")
        unpack_release("vllm-ascend", version, self.tree.root)

    def _build_base(self, progress: Progress) -> None:
        folder, lock, vllm = self._base, self._lock, self.tree.vllm_version()
        check_disk_space(folder.parent, _DISK_BYTES, "The emulator")
        progress(f"creating {folder}")
        environments.create_environment(folder, newest_minor=12)
        packages = environments.site_packages(folder)

        progress(f"downloading the source of vLLM {vllm}")
        source = folder / "source"
        unpack_release("vllm", vllm, source)
        (source / "vllm").rename(packages / "vllm")
        entry_points = (source / "vllm.egg-info" / "entry_points.txt").read_text()
        environments.declare_package(packages, "vllm", vllm, entry_points)

        # A +cpu build outranks the plain one wherever it is offered.
        torch = f"torch=={self._pin('torch')}"
        progress(f"installing {torch} and the locked dependencies")
        overrides = folder / "overrides.txt"
        overrides.write_text(_NO_TRITON)
        environments.pip_install(folder, "--overrides", str(overrides), "--constraints", str(lock), torch)
        environments.pip_install(folder, "--no-deps", "--requirements", str(lock))
        if lock.stem != f"vllm-{vllm}":
            progress(f"installing what else vLLM {vllm} asks for: no lock is shipped for it")
            overrides.write_text(f"{_NO_TRITON}{self.tree.transformers_requirement()}\n")
            wanted = str(source / "requirements" / "common.txt")
            environments.pip_install(folder, "--overrides", str(overrides), "--requirements", wanted, torch)
        shutil.rmtree(source)

        # PyPI's torchvision cannot load its operators beside a +cpu torch. Only this module needs them.
        registrations = packages / "torchvision" / "_meta_registrations.py"
        registrations.unlink()  # it is a hard link into uv's cache
        registrations.touch()

    def _compile_device(self, progress: Progress) -> None:
        progress("compiling the emulated device")
        torch = environments.site_packages(self._base) / "torch"
        self._device.mkdir()
        command = [
            environments.compiler(),
            *("-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include"),
            str(_DEVICE_SOURCE),
            *(f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-o", str(self._device / "device.so")),
        ]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=cache.BUILD_SECONDS)
        if done.returncode:
            raise HarnessError(
                f"Cannot compile the emulated device. It needs g++ 11 or later.\n{done.stderr[:3000]}"
            )

    def _link(self, folder: Path) -> None:
        base_packages = environments.site_packages(self._base)
        packages = folder / base_packages.relative_to(self._base)
        packages.mkdir(parents=True)
        (folder / "bin").mkdir()
        (folder / "bin" / "python").symlink_to(self.base_python)
        shutil.copy(self._base / "pyvenv.cfg", folder)
        (folder / "device.so").symlink_to(self._device / "device.so")
        (packages / "base.pth").write_text(
            f"{EMULATOR_PATH}\nimport site; site.addsitedir({str(base_packages)!r})\n"
        )
        (packages / "vllm_ascend").symlink_to(self.tree.root / "vllm_ascend")
        environments.declare_package(packages, "vllm_ascend", self.tree.version(), self.tree.entry_points())
        autoload = "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
        environments.declare_package(packages, "torch_npu", f"{self._pin('torch')}+emulated", autoload)


def _folder(name: str) -> Path:
    return cache_folder() / f"emulator-{name}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
