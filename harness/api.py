"""What a check may import. docs/writing-checks.md describes it.

`harness.testing` has fakes to try a check on. Every other module is private, and may change in any release.
"""

from harness.accuracy.evaluator import AccuracyEvaluator
from harness.checks.client import Completion, CompletionClient
from harness.checks.consistency import (
    check_chat_and_streaming,
    check_draining_batch,
    check_load,
    check_long_prompts,
    check_prefix_cache,
    check_ranks_agree,
    check_single_requests,
)
from harness.checks.endings import check_bad_requests, check_endings
from harness.checks.hand_off import check_hand_off, check_transferred_kv
from harness.checks.interruptions import check_aborts, check_pause, check_preemption
from harness.checks.label import check_label
from harness.checks.logprobs import LogprobComparator, LogprobDiff
from harness.checks.reference import check_logprobs, check_samples
from harness.checks.sampling import check_sampling, check_sampling_without_logprobs
from harness.checks.sleep import check_sleep_cycles, check_wake_is_refused
from harness.checks.soak import check_batch_sizes, check_soak
from harness.checks.workloads import Workloads
from harness.engines.evidence import Limits
from harness.errors import Findings, HarnessError, require
from harness.features.adapters import check_adapters
from harness.features.blocks import check_context_parallel, check_hybrid_attention
from harness.features.grammars import check_grammar_kinds, check_grammars
from harness.features.images import check_images
from harness.features.options import check_options
from harness.features.proofs import check_proofs
from harness.features.rebalancing import check_rebalancing
from harness.features.replies import check_replies
from harness.features.routes import check_routes
from harness.features.speculation import check_speculation, check_speculation_lasts, check_verification
from harness.features.tools import check_parsers
from harness.matrix.case import Case
from harness.matrix.features import Features
from harness.references.choice import Choice
from harness.references.data import Reference
from harness.references.language import check_language
from harness.services.errors import EngineFailed, RequestFailed, ServerFault
from harness.services.server import Server
from harness.speed.against import BuildComparison
from harness.speed.evaluator import SpeedEvaluator
from harness.terminal import Progress

__all__ = [  # noqa: RUF022
    # The types of fixtures, and of what they return.
    "AccuracyEvaluator",
    "BuildComparison",
    "Case",
    "Choice",
    "Completion",
    "CompletionClient",
    "Limits",
    "LogprobComparator",
    "LogprobDiff",
    "Progress",
    "Reference",
    "Server",
    "SpeedEvaluator",
    "Workloads",
    # How a check fails.
    "EngineFailed",
    "Findings",
    "HarnessError",
    "RequestFailed",
    "ServerFault",
    "require",
    # The bodies of the shipped checks.
    "check_aborts",
    "check_bad_requests",
    "check_batch_sizes",
    "check_chat_and_streaming",
    "check_draining_batch",
    "check_endings",
    "check_hand_off",
    "check_label",
    "check_language",
    "check_load",
    "check_logprobs",
    "check_long_prompts",
    "check_options",
    "check_pause",
    "check_preemption",
    "check_prefix_cache",
    "check_ranks_agree",
    "check_replies",
    "check_routes",
    "check_samples",
    "check_sampling",
    "check_sampling_without_logprobs",
    "check_single_requests",
    "check_sleep_cycles",
    "check_soak",
    "check_transferred_kv",
    "check_wake_is_refused",
    # Which features a case has, and the bodies of their checks.
    "Features",
    "check_adapters",
    "check_context_parallel",
    "check_grammar_kinds",
    "check_grammars",
    "check_hybrid_attention",
    "check_images",
    "check_parsers",
    "check_proofs",
    "check_rebalancing",
    "check_speculation",
    "check_speculation_lasts",
    "check_verification",
]
