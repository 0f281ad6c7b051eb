"""`--quantize-head` under CUDA graphs, with as large a vocabulary as Llama 3's."""

import pytest

from tests.gpu.test_wna16 import assert_within_rounding, scores
from tests.support import models, reference, wna16
from tests.support.engines import from_disk

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tied", [False, True], ids=["its own", "tied"])
def test_captured_graphs_use_an_updated_head(either_host, tmp_path, tied):
    old, new = (
        wna16.save(models.llama(n, vocab_size=128256, tie_word_embeddings=tied), tmp_path / str(n))
        for n in range(2)
    )
    given = (models.prompts(*range(40, 52)), [from_disk(new)])
    answers, report, _ = scores(either_host, old, *given, plugin="wna16", quantize_head=True)
    assert (report["wna16"]["backend"], report["wna16"]["quantized_head"]) == ("triton", 1)
    (model := wna16.load(new)).lm_head.half()  # The engine rounds the head from its own dtype.
    assert_within_rounding("8-bit head", answers, reference.with_8_bit_head(model))
