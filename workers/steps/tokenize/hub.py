"""A Hub data set, pinned to a commit and streamed only as far as calibration needs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from app.core.datasets.documents import CHARACTERS_PER_TOKEN, documents_in
from app.core.datasets.limits import dataset_error
from app.core.datasets.rows import samples_in
from app.core.datasets.samples import Sample, text_of
from app.core.errors import QuantkilnError
from app.core.hub_errors import call_hub
from app.core.spec.recipe import Calibration
from app.core.text import some_of

# These have several configs and no default, and people name them without one.
_USUAL_CONFIGS = {"allenai/c4": "en", "neuralmagic/calibration": "LLM", "salesforce/wikitext": "wikitext-2-raw-v1"}
# Documents are drawn from the start of the stream: this many times the text wanted, and never less than the minimum.
_WINDOW_FACTOR = 4
_MIN_WINDOW_CHARACTERS = 16_000_000
_MAX_ROWS = 2_000_000  # Ends a stream of blank or repeated rows.

_Answer = TypeVar("_Answer")


class HubDataset:
    def __init__(self, calibration: Calibration) -> None:
        from huggingface_hub import HfApi

        self.name = calibration.dataset
        with self._explained():
            info = self._ask(lambda: HfApi().dataset_info(self.name, expand=["sha"], timeout=60))
            self.name, self.commit = info.id, info.sha
            builder = self._ask(lambda: self._builder(calibration.config or _USUAL_CONFIGS.get(self.name.lower())))
            splits = builder.as_streaming_dataset()
        self.config: str = builder.config.name
        self.split = self._choose_split([str(name) for name in splits], calibration.split)
        stream = splits[self.split]
        rows = itertools.islice(stream.decode(False) if stream.features else stream, _MAX_ROWS)
        placed = ((f"row {number:,}", row) for number, row in enumerate(rows, start=1))
        self._unread = documents_in(samples_in(placed, calibration.column))
        self._read: list[Sample] = []

    def documents(self, tokens: int) -> Iterator[Sample]:
        remaining = max(_MIN_WINDOW_CHARACTERS, _WINDOW_FACTOR * CHARACTERS_PER_TOKEN * tokens)
        with self._explained():
            for index in itertools.count():
                if index == len(self._read):
                    self._read += itertools.islice(self._unread, 1)
                if remaining <= 0 or index == len(self._read):
                    return
                remaining -= len(text_of(self._read[index]))
                yield self._read[index]

    def _ask(self, call: Callable[[], _Answer]) -> _Answer:
        return call_hub(call, self.name, "calibration.dataset", kind="dataset")

    def _builder(self, config: str | None) -> Any:
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A request to a host other than the Hub.
        try:
            return datasets.load_dataset_builder(self.name, config, revision=self.commit)
        except ValueError:
            configs = datasets.get_dataset_config_names(self.name, revision=self.commit)
            if config in configs or (config is None and len(configs) == 1):
                raise
        message = f"{self.name} has no config {config!r}." if config else f"{self.name} has several configs."
        hint = f"Set `calibration.config` to one of {some_of(configs, 12)}."
        raise QuantkilnError("unknown_dataset_config", message, hint, "calibration.config")

    def _choose_split(self, splits: list[str], asked: str | None) -> str:
        if asked is None:
            usual = sorted((name for name in splits if name.startswith("train")), key=len) or splits
            if usual[0].startswith("train") or len(usual) == 1:
                return usual[0]
        elif asked in splits:
            return asked
        message = f"{self.name} has no split {asked or 'train'!r}."
        hint = f"Set `calibration.split` to one of {some_of(splits, 12)}."
        raise QuantkilnError("unknown_dataset_split", message, hint, "calibration.split")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (QuantkilnError, MemoryError, ImportError):
            raise
        except Exception as error:  # datasets passes on whatever its HTTP client and file readers raise.
            reason = str(error).strip().partition("\n")[0].rstrip(".")[:300]
            hint = "Retry if the Hub was out of reach. Otherwise upload the text as a file, or use `builtin:python`."
            raise dataset_error("dataset_unavailable", f"{self.name} cannot be streamed: {reason}.", hint) from error
