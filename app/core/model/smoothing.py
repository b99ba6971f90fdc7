"""The places where a factor can move from one tensor into the next without changing what the model computes.

SmoothQuant and AWQ divide an activation by a factor for each channel, and multiply the weights that read it by that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from app.core.model.anatomy import Anatomy, Linear

FACTORS_FILE = "smoothing.factors"
"""A safetensors file with one float32 vector for each site. Its suffix keeps loaders from taking it for weights."""
FACTORS_PART = "smoothing_factors"  # The quantizer saves a site's factors under the site's name and this.


@dataclass(frozen=True)
class Site:
    name: str  # This is the source's name for the module whose output is divided.
    producer: Linear | None  # None means that the module is a norm.
    consumers: tuple[Linear, ...]

    @property
    def width(self) -> int:
        return self.consumers[0].columns


@dataclass
class Rescaling:
    """The sites whose factors divide a module's outputs, and multiply its inputs."""

    outputs: str | None = None
    inputs: str | None = None


def sites_of(source: Anatomy) -> Iterator[Site]:
    family, tensors = source.family, source.files.tensors
    by_name = {linear.name: linear for linear in source.linears if linear.layer is not None}
    by_layer: defaultdict[int | None, list[Linear]] = defaultdict(list)
    for linear in by_name.values():
        by_layer[linear.layer].append(linear)
    for layer, linears in by_layer.items():
        prefix = f"{source.layers_prefix}{layer}."
        for norm, blocks in family.norm_readers.items():
            readers = tuple(f"{prefix}{block}." for block in blocks)
            consumers = tuple(item for item in linears if item.name.startswith(readers) and item.in_vllm.split != "row")
            if consumers and f"{prefix}{norm}.weight" in tensors and f"{prefix}{norm}.bias" not in tensors:
                yield Site(prefix + norm, None, consumers)
        _, up, down = family.expert_projections
        for producer in (item for item in linears if item.projection == up and f"{item.name}.bias" not in tensors):
            if consumer := by_name.get(producer.name.removesuffix(up) + down):
                yield Site(producer.name, producer, (consumer,))


def rescalings_of(sites: Iterable[Site]) -> dict[str, Rescaling]:
    """What the sites do to each module, by the source's name for it."""
    rescalings: defaultdict[str, Rescaling] = defaultdict(Rescaling)
    for site in sites:
        rescalings[site.name].outputs = site.name
        for consumer in site.consumers:
            rescalings[consumer.name].inputs = site.name
    return dict(rescalings)
