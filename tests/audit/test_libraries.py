"""The audit on what GPTQModel and llm-compressor really write."""

import numpy as np
import pytest

from app.core.audit.accounting import Accountant
from app.core.audit.decoder import Decoder
from app.core.audit.findings import Findings
from app.core.audit.modules import check_modules, read_quantization_config
from app.core.audit.namespace import infer_naming
from app.core.audit.run import audit
from app.core.model.anatomy import dissect
from app.core.model.folder import read_folder
from app.core.model.weights import Weights
from tests.audit.library_output import CASES, library_output

pytestmark = pytest.mark.slow

# gptqmodel 7.6 and llmcompressor 0.15 save these without an error.
BROKEN = {
    "gptq-fused-moe": {"weights_differ"},  # Experts from a fused source are initialised at random.
    "nvfp4-fused-moe": {"weights_differ"},
    "nvfp4-deltanet": {"fused_mismatch"},  # in_proj_qkv and in_proj_z get a global scale each.
    "w4a16-vlm": {"missing_tensor"},  # MTP tensors that the config does not declare are dropped.
    "w8a16-mixtral": {"missing_tensor", "unexpected_tensor"},  # vLLM looks for w1, w2 and w3, not gate_proj.
}


@pytest.mark.parametrize("name", CASES)
def test_raw_output_passes_unless_it_is_broken(name):
    checkpoint, source, _ = library_output(name)
    errors = [finding for finding in audit(checkpoint, source).findings if finding.severity == "error"]
    assert {finding.code for finding in errors} == BROKEN.get(name, set()), errors


@pytest.mark.parametrize(
    ("name", "rounded"),
    [("gptq", 0), ("gptq-tied-8bit", 0), ("w4a16-tied", 0), ("w4a16-asymmetric", 14), ("w8a8", 14), ("nvfp4a16", 0)],
)
def test_plain_rounding_is_told_from_gptq(name, rounded):
    assert len(audit(*library_output(name)[:2]).rounded_to_nearest) == rounded


@pytest.mark.parametrize("name", CASES)
def test_the_decoder_agrees_with_the_librarys_own(name):
    checkpoint, source, archive = library_output(name)
    ((module, theirs),) = np.load(archive).items()
    saved, findings = dissect(read_folder(checkpoint)), Findings()
    ledger = Accountant(infer_naming(dissect(read_folder(source)), saved, findings), saved, None, findings).account(
        False
    )
    with Weights(checkpoint, saved.files) as reader:
        packed = check_modules(ledger, read_quantization_config(reader, findings), findings)
        decoder = Decoder(next(item for item in packed if item.module.saved.name == module), reader)
        index = decoder.vector("g_idx")
        order = np.arange(decoder.columns) if index is None else np.argsort(index, kind="stable")
        ours = np.vstack([decoder.weights(panel, slice(None), order) for panel in decoder.panels()])
    # They round their products to 16 bits.
    np.testing.assert_allclose(ours, theirs[:, order], rtol=2**-7)
