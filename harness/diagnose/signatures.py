"""What known failures look like in an engine log.

Sources are public reports (`VA` is vllm-project/vllm-ascend) or the file that prints the message.
The classes and remedies are model-labelled.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

Kind = Literal["infrastructure", "configuration", "product", "undetermined"]


class Role(IntEnum):
    """How much a line says about the cause; the lowest role in a log decides."""

    DECISIVE = 0  # the run could not have worked, so nothing else in it says anything about the engine
    CAUSE = 1
    SYMPTOM = 2  # a timeout, a death or an unknown exception: telling only if it came first
    HINT = 3  # a wrapper, an echo from another rank, or something that healthy servers print too


@dataclass(frozen=True)
class Signature:
    kind: Kind
    title: str  # empty for an exception, which is its own title
    marks: tuple[str, ...]  # plain text, the most telling first; digits alone are a CANN error code
    remedy: str
    source: str
    role: Role = Role.CAUSE
    vague: bool = False  # gives way to a cause that the same error report goes on to name
    when: Callable[[str], object] = bool  # a further test of the line
    below: str = ""  # text that must stand shortly above the line, such as a frame of its traceback
    name: Callable[[str], str] = str  # finds in the line what fills the title's "{}"
    unexplained: bool = False  # the lines below it may yet show that the infrastructure was at fault
    aftermath: bool = False  # follows any crash, so it is no detail of an earlier error report
    only_at_start: bool = False  # once the server has served, these words do not excuse the engine


NOT_EMULATED = " is not emulated"
KILLED = "A process was killed from outside"

# After one of these lines the engine answers no more, though its API server may linger.
_DEATH = re.compile(
    r"EngineCore (encountered a fatal error|failed to start)|AsyncLLM output_handler failed"
    r"|(Worker proc|Engine core proc|RayWorkerProc) \S+ died unexpectedly|Waiting for connections to close"
)
# vLLM logs prompts, and tracebacks that it recovers from, at these levels.
CHATTER = re.compile(r"\b(DEBUG|INFO|WARNING) (\d{4}-)?\d\d-\d\d ")


# Room for the prefixes that vLLM, Ray and torchrun put before a traceback's last line.
EXCEPTION = re.compile(r"(?:^|[\])]:? +)((?:\w+\.)*(\w*(?:Error|Exception))(?:: .*)?)$")
_WRAPPERS = re.compile(
    r"EngineDeadError|EngineGenerateError|ChildFailedError|CancelledError|VLLMValidationError"
    r"|initialization failed|Worker failed with error|RPC call to|Connection (closed|reset) by peer"
    r"|TimeoutError$|Timed out waiting|RuntimeError: cancelled|error code( is |:)"
    r"|Could not load libtorchcodec"
)
# The prefixes of a worker's or an engine core's lines. With one card, the core is the worker.
_WORKER = re.compile(
    r"\((Worker|VllmWorker|EngineCore|RayWorker)|\[rank\d+\]"
    r"|\[(multiproc_executor|multiproc_worker_utils|worker_base|core)\.py:\d+\]"
)
_REFUSAL = re.compile(
    r"(ValueError|NotImplementedError): .*(not (yet |currently )?support|[Uu]nsupported|only support"
    r"|not compatible|incompatible|[Pp]lease (set|use|install|upgrade))"
)
# A return code, or a message ID such as EZ1001. ERR99999 is left out: it follows any Python exception.
_CANN_CODE = re.compile(
    r"(?:error code(?: is |: ?)|runtime result = )(\d+)|\b(E[A-Z\d]\d{4})(?::|\[PID)|\) (ERR0\d{4}) "
)
_MISSING_KERNEL = re.compile(r"""(?:NotEmulated(?:: |\(\\?["'])([^{}]+?)|([^\s"'({}]+)) is not emulated""")
_BUGS = {
    "AssertionError",
    "AttributeError",
    "IndexError",
    "KeyError",
    "NameError",
    "NotImplementedError",
    "TypeError",
    "UnboundLocalError",
    "ZeroDivisionError",
}


def announces_death(line: str) -> bool:
    """Return whether this line of a log says that the engine has died."""
    return bool(_DEATH.search(line)) and not CHATTER.search(line)


def _raised(line: str) -> str | None:
    match = EXCEPTION.search(line)
    return match[2] if match and not _WRAPPERS.search(line) else None


def _raised_in_worker(line: str) -> bool:
    return bool(_raised(line) and _WORKER.search(line))


def _cann_code(line: str) -> str:
    match = _CANN_CODE.search(line)
    if not match:
        return ""
    return match[1] or match[2] or match[3]


def _lacks_resource(line: str) -> bool:
    """CANN's return codes that begin with 2 say that a resource or a feature is not available."""
    return bool(re.fullmatch(r"2\d{5}", _cann_code(line)))


def _operator(line: str) -> str:
    match = re.search(r"operator name is (\w+)", line)
    return match[1] if match else ""


def _missing_kernel(line: str) -> str:
    match = _MISSING_KERNEL.search(line)
    if not match or re.search(r"\braise \w", line):  # a traceback also quotes the source
        return ""
    return match[1] or match[2]


def _others_hold_the_card(line: str) -> bool:
    sizes = re.search(r"([\d.]+) GiB total capacity.*?([\d.]+) (\w)iB free; ([\d.]+) GiB reserved", line)
    if not sizes:
        return False
    free = float(sizes[2]) if sizes[3] == "G" else 0
    return free + float(sizes[4]) < float(sizes[1]) / 2


def _card_is_occupied(line: str) -> bool:
    sizes = re.search(r"\((\d+\.?\d*)/(\d+\.?\d*) GiB\)", line)
    return bool(sizes and float(sizes[1]) < 0.9 * float(sizes[2]))


# Where two signatures match one line, the first of them counts.
# fmt: off
SIGNATURES = (
    Signature("configuration", "{}" + NOT_EMULATED, (NOT_EMULATED,),
        "The emulated device lacks this kernel or feature, so the engine was not judged. "
        "Run the case on an NPU.", "the emulated device",
        Role.DECISIVE, when=_missing_kernel, name=_missing_kernel),

    Signature("configuration", "CANN's operator package is broken", ("Failed to verify the OPP",),
        "Install the kernels package that matches this CANN release and this chip.", "VA#4284"),
    Signature("infrastructure", "HCCL's host port is taken", ("EJ0003", "EI0019"),
        "Another job holds the port. Give each its own HCCL_IF_BASE_PORT, or set "
        "HCCL_HOST_SOCKET_PORT_RANGE=auto.", "VA#405, VA#16205"),
    Signature("infrastructure", "HCCL's device port is taken", ("port[16666] fail",),
        "Another job uses this card. To share cards, set HCCL_NPU_SOCKET_PORT_RANGE=auto.", "VA#4725"),
    Signature("infrastructure", "HCCP cannot start", ("EJ0001",),
        "An earlier job may still hold the card. Let it end and wait 10 s.", "verl#332"),
    Signature("infrastructure", "An NPU network port is down", ("EJ0002",),
        "Have the card's link and the topology settings checked.", "VA#1815"),
    Signature("infrastructure", "The device cannot be opened", ("507033",),
        "Try another card, and have the host checked.", "Ascend/samples#21", vague=True),
    Signature("infrastructure", "A port is in use", ("EADDRINUSE", "Address already in use"),
        "Another process took the port first. Start again on another.", "vllm#39015"),
    Signature("infrastructure", "The disk is full", ("No space left on device",),
        "Free space in the temporary folder, the caches or /dev/shm.", "ENOSPC"),
    Signature("infrastructure", "The model hub is unavailable",
        ("502 Server Error", "503 Server Error", "504 Server Error"),
        "Download the model beforehand and run offline.", "vllm#48830"),
    Signature("infrastructure", "The card is occupied", ("Free memory on device",),
        "Another process holds the card's memory. Find it with `npu-matrix doctor`.",
        "VA#14628, vllm#20305", when=_card_is_occupied),
    Signature("infrastructure", "The card is occupied", ("NPU out of memory",),
        "This process holds under half of the card. Find what holds the rest with `npu-matrix doctor`.",
        "VA#19", when=_others_hold_the_card),

    Signature("configuration", "More memory is asked for than is free",
        ("Free memory on device", "is less than desired CPU memory", "is less than requested memory for kv"),
        "Lower gpu-memory-utilization or kv-cache-memory-bytes.", "vllm/v1/worker/{utils,cpu_worker}.py"),
    Signature("configuration", "Graph capture ran out of streams", ("EL0009", "Alloc sq cq fail", "207008"),
        "Memory and disk are not short, whatever the message says. Capture fewer batch sizes, use "
        "`graph: acl_decode`, or move to HDK 25.5.1 or later.", "VA#9691, VA#12113"),
    Signature("configuration", "The NPU is out of memory", ("NPU out of memory",),
        "Use more cards, a shorter max-model-len or a lower gpu-memory-utilization. "
        "After several sleep cycles, suspect a leak instead.", "VA#1127, VA#9563"),
    Signature("configuration", "The runtime could not allocate memory", ("EL0004", "207001"),
        "Lower gpu-memory-utilization to leave room for HCCL and graphs.", "VA#3141", vague=True),
    Signature("configuration", "The KV cache is too small",
        ("To serve at least one request", "No available memory for the cache blocks"),
        "Lower max-model-len, or give the cache more memory or more cards.",
        "vllm/v1/core/kv_cache_utils.py"),
    Signature("configuration", "HCCL_BUFFSIZE is too small", ("HCCL_BUFFSIZE is too SMALL",),
        "Set HCCL_BUFFSIZE under `env:` to the size that the line names.", "VA#5287"),
    Signature("configuration", "No such device", ("207004", "107001"),
        "Correct ASCEND_RT_VISIBLE_DEVICES, or the devices given to the container.", "gpustack#3352"),
    Signature("configuration", "CANN or NNAL is not loaded",
        ("libhccl.so: cannot open", "libatb.so: cannot open", "Failed to infer device type"),
        "Source ascend-toolkit/set_env.sh and nnal/atb/set_env.sh under /usr/local/Ascend.",
        "VA#262, VA#152, VA#2727"),
    Signature("configuration", "The driver's libraries are not found", ("libascend_hal.so: cannot open",),
        "Mount /usr/local/Ascend/driver into the container, and put its lib64 on LD_LIBRARY_PATH.",
        "VA#1440"),
    Signature("configuration", "CANN's compiler cannot start", ("GEInitialize failed",),
        "The lines above it name what is missing, often a Python package that CANN needs.", "VA#302",
        only_at_start=True),
    Signature("configuration", "Too few devices are visible", ("local_world_size (",),
        "Give the container its devices, or choose a smaller layout.", "VA#14631", when=_raised),
    Signature("configuration", "The builds do not match", ("undefined symbol",),
        "Install torch, torch_npu, CANN and vllm-ascend as one matching set.", "VA#117"),
    Signature("configuration", "CANN or NNAL is not loaded", ("OSError",),
        "Install NNAL, and source nnal/atb/set_env.sh under /usr/local/Ascend.", "VA#10525",
        when=_raised, below="_register_atb_extensions"),
    Signature("configuration", "The installed CANN lacks an operator", ("not in libopapi.so",),
        "Install the CANN release and the custom operators that this vllm-ascend needs.", "VA#5158"),
    Signature("configuration", "vllm-ascend's own operators are not built",
        ("'_C_ascend' object has no attribute", "'_C' object has no attribute"),
        "Rebuild the engine with its custom kernels.", "torch/_ops.py"),
    Signature("configuration", "A plugin of vLLM cannot load", ("Error",),
        "Reinstall the plugin that the lines above name, in the release that matches vLLM.", "VA#3403",
        when=_raised, below="Failed to load plugin", only_at_start=True),
    Signature("configuration", "Built without the sleep allocator", ("camem allocator is not available",),
        "Rebuild vllm-ascend with COMPILE_CUSTOM_KERNELS=1.", "VA#556"),
    Signature("configuration", "Waking is refused with NZ on", ("FRACTAL_NZ mode is enabled",),
        "Sleep with `nz: 0`.", "vllm_ascend/worker/worker.py"),
    Signature("configuration", "Sleep is refused with expandable segments",
        ("Expandable segments are not compatible",),
        "Remove expandable_segments from PYTORCH_NPU_ALLOC_CONF.", "vllm_ascend/device_allocator/camem.py"),
    Signature("configuration", "ACL graph is refused with blocking launches",
        ("incompatible with ASCEND_LAUNCH_BLOCKING",),
        "Unset ASCEND_LAUNCH_BLOCKING, or use `graph: eager`.", "vllm_ascend/platform.py"),
    Signature("configuration", "vLLM rejects an option",
        ("error: unrecognized arguments", "error: argument "),
        "Correct it under `serve:`; `vllm serve --help=all` lists what this release takes.", "argparse"),
    Signature("configuration", "TP does not divide the attention heads",
        ("must be divisible by tensor parallel size",),
        "Choose another TP size. With `heads:` on the model, such layouts are left out.",
        "vllm/config/model.py"),
    Signature("configuration", "max-model-len is beyond the model's", ("User-specified max_model_len",),
        "Lower max-model-len under `serve:`.", "vllm/config/model.py"),
    Signature("configuration", "The model is not found",
        ("Repo id must be in the form", "Repo id must use alphanumeric", "LocalEntryNotFoundError: ",
         "RepositoryNotFoundError: ", "Invalid repository ID or local directory"),
        "Check the model's `source:`. A folder that does not exist is taken for a hub id; "
        "offline, the model must already be in the cache.", "huggingface_hub/errors.py"),
    Signature("configuration", "vLLM rejects the configuration", ("Value error, ",),
        "Change the setting that the line names.", "pydantic, under vllm/config/",
        vague=True, only_at_start=True),

    Signature("product", "A kernel used a bad address", ("MTE instruction is out of range",),
        "Rule out a small HCCL_BUFFSIZE, then report it with the device's plog.", "VA#8015, VA#2674"),
    Signature("product", "An operator's tiling or shape check failed", ("561002",),
        "Report it with the operator and its shapes.", "VA#10769", vague=True),
    Signature("product", "An operator rejected its arguments", ("161002",),
        "The EZ1001 line below it says which shape or type. Report it with that.", "VA#2807", vague=True),
    Signature("product", "A graph failed on the device", ("507011",),
        "Compare with `graph: eager`, and report it with the device's plog.", "VA#7676", vague=True),
    Signature("product", "AI core exception", ("507015",),
        "The device's plog (~/ascend/log) names the kernel. Report it with that.", "VA#10122", vague=True),
    Signature("product", "Vector core exception", ("507035",),
        "The device's plog (~/ascend/log) names the kernel. Report it with that.", "VA#2349", vague=True),
    Signature("product", "AI CPU operator exception", ("507018",),
        "Find the first failing operator in the device's plog (~/ascend/log).", "VA#2105", vague=True),
    Signature("product", "A process crashed in native code",
        ("Segfault encountered", "Segmentation fault", "Fatal Python error", "(exit code: -11)",
         "(exit code: -6)", "(exit code: -7)"),
        "Report it with the stack that follows. `npu-matrix narrow` finds what it takes.",
        "faulthandler, vllm/v1/executor/multiproc_executor.py"),

    Signature("product", "The model computed NaN or infinity", ("not JSON compliant",),
        "A logprob was not a finite number. `npu-matrix narrow` finds what it takes.", "json",
        Role.SYMPTOM, when=_raised),
    Signature("configuration", "",
        ("ModuleNotFoundError: ", "ImportError: ", "PackageNotFoundError: ", "cannot open shared object",
         "Failed to load the backend extension"),
        "The install is broken or incomplete. Install vLLM, vllm-ascend, torch_npu and CANN as one "
        "matching set.", "Python", Role.SYMPTOM, when=_raised),
    Signature("configuration", "", ("ValueError: ", "NotImplementedError: "),
        "The engine refuses this model or setting. Change what the line names.", "Python",
        Role.SYMPTOM, when=lambda line: _raised(line) and _REFUSAL.search(line), only_at_start=True),
    Signature("product", "", ("Error",),
        "The engine's own code broke. `npu-matrix narrow` finds what it takes.", "Python",
        Role.SYMPTOM, when=lambda line: _raised(line) in _BUGS),
    Signature("product", "The operator {} failed", ("current working operator name is",),
        "Calls are asynchronous, so the traceback may mislead. Read the device's plog (~/ascend/log).",
        "VA#1502, VA#2260", Role.SYMPTOM, vague=True, when=_operator, name=_operator, unexplained=True),
    Signature("product", "torch.compile failed", ("torch._dynamo.exc.", "torch._inductor.exc."),
        "Compare with `graph: eager`, and report it with the traceback.", "vllm#48848",
        Role.SYMPTOM, vague=True, unexplained=True),
    Signature("product", "", ("Error", "Exception"),
        "A worker raised this exception. `npu-matrix narrow` finds what it takes.", "Python",
        Role.SYMPTOM, when=_raised_in_worker, unexplained=True),
    Signature("undetermined", "", ("Error", "Exception"),
        "This is the first exception in the log, and no known signature matches it.", "Python",
        Role.SYMPTOM, when=_raised, unexplained=True),

    Signature("product", "A core timed out", ("507014", "507034"),
        "No earlier error explains it. Report it with the device's plog.", "VA#4972, VA#16205", Role.SYMPTOM),
    Signature("product", "A collective timed out", ("EI0002", "507048"),
        "A rank never joined it, as when DP ranks fall out of step. Find that rank; a retry would hide it.",
        "VA#1443, VA#3413", Role.SYMPTOM),
    Signature("undetermined", "A peer did not connect", ("EI0006", "EI0009"),
        "The cause is on another rank or on the link. Read the other ranks' logs, then check the network "
        "and HCCL_CONNECT_TIMEOUT.", "VA#486, VA#5461, VA#3162", Role.SYMPTOM),
    Signature("undetermined", "A stream failed during graph replay", ("107020", "107027"),
        "Look for an earlier allocation failure on any rank.", "VA#13218", Role.SYMPTOM),
    Signature("undetermined", KILLED, ("(exit code: -9)", "(exit code: -15)"),
        "Look for the out-of-memory killer in `dmesg`.",
        "vllm/v1/executor/multiproc_executor.py", Role.SYMPTOM, aftermath=True),
    Signature("undetermined", "A worker died without a word", ("died unexpectedly", "unexpectedly exits"),
        "It crashed in native code or was killed. `dmesg` shows which.",
        "vllm/v1/executor/multiproc_executor.py", Role.SYMPTOM, aftermath=True),
    Signature("undetermined", "A worker stopped answering", ("TimeoutError: RPC call to",),
        "It is stuck or stopped. `py-spy dump` on each worker shows where.",
        "vllm/v1/executor/multiproc_executor.py", Role.SYMPTOM, aftermath=True),
    Signature("configuration", "CANN lacks a resource or a feature ({})", ("error code", "runtime result = "),
        "Look the code up in CANN's error reference, and read the device's plog (~/ascend/log).",
        "torch_npu", Role.SYMPTOM, vague=True, when=_lacks_resource, name=_cann_code, unexplained=True),
    Signature("product", "A CANN call failed with {}",
        ("error code", "runtime result = ", "[PID", "Inner Error", "ERR0"),
        "Look the code up in CANN's error reference, and report it with the device's plog (~/ascend/log).",
        "torch_npu", Role.SYMPTOM, vague=True, when=_cann_code, name=_cann_code, unexplained=True),

    Signature("undetermined", KILLED, ("API server: shutdown triggered",),
        "The API server was sent SIGTERM or SIGINT. Find what sent it.", "vllm/entrypoints/launcher.py",
        Role.HINT),
    Signature("undetermined", "A peer went away", ("Connection closed by peer", "Connection reset by peer"),
        "Another rank ended first. Read its log.", "gloo", Role.HINT),
    Signature("undetermined", "The engine stopped", ("EngineDeadError", "initialization failed"),
        "The cause is not in this log. Look for a kill in `dmesg`, and read any other host's log.",
        "vllm/v1/engine/exceptions.py", Role.HINT),
    Signature("undetermined", "A worker is slow or stuck", ("No available shared memory broadcast block",),
        "Normal while compiling. Otherwise `py-spy dump` on each worker shows where it waits.",
        "VA#3717, VA#7635", Role.HINT),
    Signature("undetermined", "Shutdown waits for a request", ("Waiting for connections to close",),
        "The server was told to stop with a request in flight. Only SIGKILL ends it.", "uvicorn", Role.HINT),
    Signature("undetermined", "torchcodec cannot load", ("RuntimeError: Could not load libtorchcodec",),
        "A text model does not need it. If this stopped the server, uninstall torchcodec.",
        "vllm/utils/import_utils.py", Role.HINT, when=lambda line: not CHATTER.search(line)),
)
# fmt: on
