# The prose and the examples of the OpenAPI document. Tests hold each example to its schema.

description: |
  Send `Authorization: Bearer KEY`. Every error is an RFC 9457 problem document with a stable `code`.
  Lists are `{data, has_more}`, paged with `after` and `limit`. Later versions may add fields to any reply.

tags:
  - {name: plans, description: "What a job would do and need, before any GPU time."}
  - {name: jobs, description: "Submitting, following, cancelling and retrying builds."}
  - {name: artifacts, description: "Checkpoints, by file or as one archive."}
  - {name: datasets, description: Uploaded calibration data.}
  - {name: triggers, description: "Builds from Hugging Face, GitHub and generic webhooks."}
  - {name: webhooks, description: Signed messages to your endpoints when a job changes.}
  - {name: workers, description: The machines that take jobs.}
  - {name: health, description: Probes and metrics. They need no key.}

# What `fire_trigger` takes in place of a key.
signatures:
  hub_secret: {name: X-Webhook-Secret, description: "A `huggingface` trigger's secret."}
  hmac_signature:
    name: X-Hub-Signature-256
    description: "`sha256=` and the body's HMAC in hex, for a `github` or `generic` trigger."
  standard_signature:
    name: webhook-signature
    description: "Standard Webhooks, with `webhook-id` and `webhook-timestamp`, for a `generic` trigger."

headers:
  Location: Where the new resource is.
  Idempotent-Replayed: "`true` when the Idempotency-Key had already made this job."
  Quantkiln-Log-Cursor: Pass it as `after` to get only what follows.
  ETag: The file's sha256, in quotes.
  Content-Range: Which bytes these are, and the size of the file.
  Retry-After: Seconds to wait before asking again.
  WWW-Authenticate: The kind of proof that the route takes.
  webhook-id: The same in every attempt. Keep it, to drop repeats.
  webhook-timestamp: When this attempt was made, in seconds since 1970.
  webhook-signature: "`v1,` and the HMAC-SHA256 of `id.timestamp.body`, in base64."

headers_by_status:
  "201": [Location]
  "206": [ETag, Content-Range]
  "401": [WWW-Authenticate]
  "416": [Content-Range]
  "429": [Retry-After]
  "503": [Retry-After]

headers_by_operation:
  create_job: {"201": [Idempotent-Replayed]}
  get_logs: {"200": [Quantkiln-Log-Cursor]}
  get_file: {"200": [ETag]}

errors:
  "401": {code: unauthorized, detail: The request has no key., hint: "Send `Authorization: Bearer KEY`."}
  "403":
    code: forbidden
    detail: This needs the write role, and the key has read.
    hint: Use a key from `quantkiln keys create --role write`.
  "404": {code: job_not_found, detail: There is no job job_1., hint: Check the id.}
  "409": {code: job_finished, detail: job_1 has already succeeded., hint: There is nothing to cancel.}
  "413": {code: body_too_large, detail: The body is larger than 1.0 MiB., hint: Send only the fields of the resource.}
  "416": {code: range_not_satisfiable, detail: "The file has 3,000 bytes.", hint: Ask for a range inside it.}
  "422":
    code: invalid_spec
    detail: Unknown field `methd`.
    hint: Did you mean `method`?
    problems: [{code: unknown_field, message: Unknown field `methd`., hint: "Did you mean `method`?", field: methd}]
  "429": {code: rate_limited, detail: "This key is past its limit of 1,200 writes a minute.", hint: Try again in 1 s.}
  "503": {code: database_unavailable, detail: The database did not answer., hint: Try again shortly.}

examples:
  Plan: &plan
    source:
      id: &model HuggingFaceTB/SmolLM2-135M-Instruct
      commit: &commit 12fd25f77366fa6b3b4b768ec3050bf629380bac
      fingerprint: *commit
      license: apache-2.0
      model_type: llama
      architecture: LlamaForCausalLM
      family: Llama
      dtype: bfloat16
      parameters: 134515008
      bytes: 269030016
      layers: 30
      hidden_size: 576
      experts: 0
      context_length: 8192
    method: &method {type: gptq, bits: 4, group_size: 64}
    assignment: {groups: [{method: *method, layers: [model.layers.0.mlp.down_proj, model.layers.0.mlp.gate_up_proj]}]}
    backend: stream
    save_format: native
    output:
      format: gptq
      model_type: llama
      architecture: LlamaForCausalLM
      prefixes: [model.embed_tokens.*, model.layers.*, model.norm.*]
      has_vision: false
      language_model_only: false
      min_vllm: "0.10"
    modules:
      quantized: 210
      parameter_share: 0.7893
      groups: [{name: mlp, quantized: true, modules: 90, parameters: 79626240, example: model.layers.0.mlp.down_proj}]
    estimate: {output_bytes: 114523776, vram_bytes: 1246461952, ram_bytes: 2772697088, disk_bytes: 441384192}
    tensor_parallel_sizes: [1, 3]
    serving: {max_model_len: 8192, kv_cache_bytes: 188743680, cards: [{memory_gib: 12, cards: 1}]}
    problems: []
    warnings: []
  Job:
    id: &job job_6637377e12ef5d34318a985
    status: running
    verdict: pending
    waiting: null
    cancel_requested: false
    spec: &spec {model: *model, method: *method}
    plan: *plan
    stages:
      - name: quantize
        status: running
        attempts: 1
        worker: quantize@gpu-1
        gpus: [&gpu GPU-8f6d0c52-1b7e-4a39-9c41-5e2a7d3b9f10]
        step: quantize
        progress: {message: Layer 12 of 30, done: 12, total: 30, seconds_left: 9}
        steps: [{name: fetch, status: succeeded, seconds: 2.5}, {name: quantize, status: running, seconds: null}]
        started_at: &time "2026-12-01T09:30:00Z"
        finished_at: null
    artifact: null
    reports: {}
    serve_command: null
    error: null
    retry_of: null
    created_at: *time
    started_at: *time
    finished_at: null
  Event:
    id: 41
    type: progress
    message: Layer 12 of 30
    stage: quantize
    step: quantize
    done: 12
    total: 30
    seconds_left: 9
    created_at: *time
  Artifact:
    id: &artifact art_66373790a41b2c07f5e6d18
    job_id: *job
    status: verified
    size: 114523776
    built_by: *job
    files:
      - path: model.safetensors
        size: 114523776
        sha256: &sha256 5b0c1e7a9d3f48c2a6e1b7d094f3c8e25a7d6b1f0c9e84a3d2b5f7e6c1a09d84
    created_at: *time
  Dataset:
    id: ds_663737712c9e04b7a1d53f6
    name: chats.jsonl
    size: 2104832
    sha256: *sha256
    format: jsonl
    kind: chat
    column: messages
    rows: 1000
    characters: 1988410
    estimated_tokens: 497102
    notes: []
    created_at: *time
  Worker:
    id: wrk_6637376f03a8d5c19e47b20
    name: quantize@gpu-1
    pool: quantize
    status: busy
    job_id: *job
    gpus: [{index: 0, uuid: *gpu, name: NVIDIA H100, memory_bytes: 85520809984, compute_capability: "9.0"}]
    ram_bytes: 137438953472
    disk_bytes: 1099511627776
    versions: {torch: 2.13.0}
    sandbox: false
    can_publish: false
    started_at: *time
  Trigger: &trigger
    id: &trigger_id trg_6637377dcd4a1259632d329
    name: SmolLM2 at 4 bits
    kind: huggingface
    ref: main
    revision_from_ref: false
    spec: *spec
    enabled: true
    fire_path: /v1/triggers/trg_6637377dcd4a1259632d329/fire
    created_at: *time
  CreatedTrigger: {<<: *trigger, secret: &secret whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA}
  Firing:
    id: fir_6637377de3f8b9ee7f7bf70
    trigger_id: *trigger_id
    event: repo.content.update
    delivery_id: null
    times_received: 1
    repository: *model
    ref: refs/heads/main
    commit: *commit
    revision: *commit
    status: submitted
    reason: null
    message: Submitted as job_6637377e12ef5d34318a985.
    problems: []
    job_id: *job
    created_at: *time
    finished_at: *time
  Endpoint: &endpoint
    id: &endpoint_id whe_6637377dbfcc55c8fef4cae
    name: Deployments
    url: https://ci.example.com/quantkiln
    events: [job.succeeded, job.failed]
    enabled: true
    disabled_reason: null
    created_at: *time
  CreatedEndpoint: {<<: *endpoint, secret: *secret}
  Message: &message
    type: job.succeeded
    timestamp: *time
    data:
      id: *job
      status: succeeded
      verdict: verified
      model: *model
      commit: *commit
      metadata: {}
      artifact_id: *artifact
      serve_command: vllm serve .
      error: null
      retry_of: null
  Delivery:
    id: msg_6637377e1fc680b73e44cb1
    endpoint_id: *endpoint_id
    event: job.succeeded
    job_id: *job
    status: succeeded
    payload: *message
    attempts: [{at: *time, seconds: 0.147, status_code: 204, response: "", error: null}]
    next_attempt_at: null
    created_at: *time
    finished_at: *time
  Health: {status: ok, version: 0.1.0}
