"""The file that says which runners there are."""

from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from harness.documents import Lowered, OneOrMany, Schema, read_document, typed
from harness.errors import HarnessError
from harness.matrix.case import Backend
from harness.matrix.settings import Soc

_RELEASE = "{release}"
_Variables = dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str]


class Cluster(Schema):
    hosts: int = Field(gt=1, description="The most hosts that one case may take.")
    namespace: str = "default"
    resource: str = Field("huawei.com/ascend-1980", description="The device plugin's name for a card.")
    cache_claim: str | None = Field(None, description="A volume claim with the models, for /root/.cache.")
    node_selector: dict[str, str] = {}
    tolerations: Annotated[OneOrMany[dict[str, Any]], BeforeValidator(typed)] = []
    env: dict[str, str] = {}
    setup: str = Field("", description="Puts npu-matrix on PATH in a pod, in place of pip.")
    runner_image: str = Field("", description="Has kubectl, for the job that creates the pods.")


class PoolCache(Schema):
    paths: OneOrMany[str] = Field(min_length=1, description="What a job keeps for the next one.")
    inputs: OneOrMany[str] = Field([], description="Files and folders. A change in one starts a new cache.")


def _version(text: str) -> str:
    """Return the release as images are tagged with it: 0.23 is 0.23.0."""
    try:
        version = Version(text)
    except InvalidVersion:
        raise ValueError(f"'{text}' is not a release, such as 0.23.0.") from None
    padding = ".0" * (3 - len(version.release))
    return str(version).replace(version.base_version, version.base_version + padding, 1)


class Pool(Schema):
    label: str = Field(description="For `runs-on`. With a cluster: a runner that has kubectl.")
    backend: Annotated[Backend, Lowered] = "ascend"
    emulate: bool = Field(False, description="The runner has no NPU, and uses the emulated device.")
    soc: Annotated[Soc, Lowered] | None = None
    cards: int = Field(gt=0, description="On each host.")
    image: str = Field("", description="Has the engine. With {release} in it, a run may choose another.")
    options: str = Field("", description="For `docker create`, where the runner supplies no devices.")
    release: Annotated[str, AfterValidator(_version)] | None = None
    tiers: OneOrMany[Annotated[Literal["pr", "nightly", "weekly"], Lowered]] = Field(
        ["pr", "nightly", "weekly"]
    )
    jobs: int = Field(4, gt=0, description="The most jobs that its cases are spread over.")
    env: _Variables = {}
    cache: PoolCache | None = None
    setup: str = Field("", description="Shell commands that prepare the runner.")
    install: str = Field("", description="Shell commands that build and install the checkout they run in.")
    cluster: Cluster | None = None

    @model_validator(mode="after")
    def _says_what_it_runs(self) -> "Pool":
        if self.emulate and (self.backend != "ascend" or self.soc or self.cluster):
            raise ValueError("an emulated pool takes no `backend`, `soc` or `cluster`.")
        if self.install and (self.emulate or self.backend != "ascend"):
            raise ValueError("only a pool of NPU runners takes `install`. The harness installs the others.")
        if self.backend == "ascend" and not self.emulate and not (self.soc and self.release):
            raise ValueError("a pool of NPU runners needs `soc` and `release`.")
        if self.cluster and not self.image:
            raise ValueError("a cluster needs an `image` for its pods.")
        return self


class _PoolsFile(Schema):
    # The names become those of jobs, artifacts and folders.
    pools: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,60}$")], Pool] = Field(min_length=1)


def read_pools(path: Path, release: str | None = None) -> dict[str, Pool]:
    """The pools by name, with their images spelled out. Given a release, only those that can run it."""
    pools = read_document(path).parse(_PoolsFile).pools
    if release:
        try:
            release = _version(release)
        except ValueError as error:
            raise HarnessError(f"--release: {error}") from None
        pools = {
            name: pool.model_copy(update={"release": release})
            for name, pool in pools.items()
            if pool.release == release or _RELEASE in pool.image or pool.emulate
        }
        if not pools:
            raise HarnessError(f"No pool in {path} has release {release}, or {_RELEASE} in its image.")
    return {
        name: pool.model_copy(update={"image": pool.image.replace(_RELEASE, str(pool.release))})
        for name, pool in pools.items()
    }
