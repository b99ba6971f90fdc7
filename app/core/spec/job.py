"""The spec: all that a user says about a job."""

import re
from typing import Any, Literal
from urllib.parse import unquote

from pydantic import ConfigDict, Field, JsonValue, ValidationInfo, field_validator, model_validator

from app.core.backends import Backend
from app.core.fields import Section
from app.core.schemes import AnyMethod, Method
from app.core.schemes.gptq import Gptq
from app.core.schemes.kv_cache import KvCache
from app.core.spec.evaluate import Evaluate
from app.core.spec.proof import Benchmark, Serve, Verify
from app.core.spec.publish import Publish
from app.core.spec.recipe import Calibration, Modules, Rule, SaveFormat

_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<repo>[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?:[/?#].*)?"
)


class Spec(Section):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "method": {"type": "gptq", "group_size": 64}}]
        }
    )

    model: str = Field(min_length=1, max_length=1024)
    """A Hub id or URL, or an absolute folder path."""
    revision: str | None = Field(default=None, min_length=1, max_length=256)
    """A branch, tag or commit of a Hub model. Unset: `main`. The plan pins it to a commit."""
    method: AnyMethod = Gptq()
    rules: list[Rule] = Field(default=[], max_length=16)
    """Other methods for some modules. The first match wins over `method`, and `modules.ignore` wins over all."""
    kv_cache: KvCache | None = None
    """Calibrate scales for a KV cache in this type, and serve with it."""
    backend: Literal["auto", Backend] = "auto"
    modules: Modules = Modules()
    calibration: Calibration = Calibration()
    save_format: Literal["auto", SaveFormat] = "auto"
    wrapper_from: str | None = Field(default=None, min_length=1, max_length=1024)
    """A composite model that lends `full_wrapper` its config, vision tower, MTP tensors and processor files."""
    trust_remote_code: bool = False
    """Run the model's own Python code. The operator must have allow-listed the model."""
    serve: Serve = Serve()
    verify: Verify | None = Verify()
    benchmark: Benchmark | None = Benchmark()
    evaluate: Evaluate | None = None
    publish: Publish | None = None
    priority: int = Field(default=0, ge=-100, le=100)
    """Higher runs first."""
    gpus: int = Field(default=1, ge=1, le=16)
    """GPUs that the quantize stage takes, on workers that have any."""
    reuse: bool = True
    """Take the checkpoint of an identical finished build instead of quantizing again."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def needs_verify_stage(self) -> bool:
        return any((self.verify, self.benchmark, self.evaluate))

    @property
    def methods(self) -> dict[str, Method]:
        """Each method that the spec names, by the path of its field."""
        return {"method": self.method} | {f"rules.{index}.method": rule.method for index, rule in enumerate(self.rules)}

    @property
    def needs_calibration(self) -> bool:
        return bool(self.kv_cache) or any(method.needs_calibration for method in self.methods.values())

    @property
    def reads_dataset(self) -> bool:
        """The held-out text comes from `calibration.dataset` too."""
        return self.needs_calibration or self.verify is not None

    @property
    def needs_original(self) -> bool:
        """Whether the verify stage serves the source model too."""
        return any(section and section.compare_original for section in (self.benchmark, self.evaluate))

    @field_validator("publish")
    @classmethod
    def _publish_needs_the_gate(cls, publish: Publish | None, info: ValidationInfo) -> Publish | None:
        if publish and info.data.get("verify", True) is None:
            raise ValueError("only a verified checkpoint is published, so remove `verify: null` or `publish`")
        return publish

    @model_validator(mode="before")
    @classmethod
    def _accept_hub_urls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for key in ("model", "wrapper_from"):
            if isinstance(data.get(key), str):
                data[key] = data[key].strip()
                if url := _HUB_URL.fullmatch(data[key][:1025]):
                    data[key] = url["repo"]
                    if key == "model" and url["revision"] and not data.get("revision"):
                        data["revision"] = unquote(url["revision"])
        return data
