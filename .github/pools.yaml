# The runners that `npu-matrix shards` may use; see docs/ci.md. The labels are those of vllm-ascend's own CI.
# Put your registry or mirror, and its namespace, in front of each image.
pools:
  cpu: {label: ubuntu-latest, backend: cpu, cards: 4}
  emulated: {label: ubuntu-latest, emulate: true, cards: 4, cache: {paths: ~/.cache/npu-matrix}}

  a2-1: &a2
    label: linux-aarch64-a2b3-1
    cards: 1
    soc: a2
    release: 0.23.0
    image: vllm-ascend:v{release}
    env: &hub {VLLM_USE_MODELSCOPE: "True"} # add HF_HUB_OFFLINE: 1 where the models are downloaded ahead
  a2-2: {<<: *a2, label: linux-aarch64-a2b3-2, cards: 2}
  a2-4: {<<: *a2, label: linux-aarch64-a2b3-4, cards: 4}
  a2-8: {<<: *a2, label: linux-aarch64-a2b3-8, cards: 8}

  a3-4: &a3
    label: linux-aarch64-a3-4
    cards: 4
    soc: a3
    release: 0.23.0
    image: vllm-ascend:v{release}-a3
    env: *hub
    tiers: [nightly, weekly]
  a3-16: {<<: *a3, label: linux-aarch64-a3-16, cards: 16}
  a3-cluster:
    <<: *a3
    label: linux-aarch64-a3-0
    cards: 16
    tiers: weekly
    cluster:
      hosts: 4
      namespace: vllm-project
      runner_image: vllm-ascend:nightly-cpu
      tolerations: {key: dedicated, operator: Equal, value: night, effect: NoSchedule}
      cache_claim: models # the claim that holds your /root/.cache

  310p-4:
    label: linux-aarch64-310p-4
    cards: 4
    soc: 310p
    release: 0.23.0
    image: vllm-ascend:v{release}-310p
    env: *hub
    tiers: [nightly, weekly]

  # The last release with GE graph mode.
  ge-4: &ge
    label: linux-aarch64-a2b3-4
    cards: 4
    soc: a2
    release: 0.11.0
    image: vllm-ascend:v0.11.0
    env: *hub
    tiers: [nightly, weekly]
  ge-8: {<<: *ge, label: linux-aarch64-a2b3-8, cards: 8}
