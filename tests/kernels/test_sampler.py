import shutil
from collections import Counter

import pytest
import torch

from gpurun.measure.exact import Law
from kernels.sampler import build, faults, kernel, oracle, portable
from kernels.sampler.contract import DTYPES, KEPT, TICKETS


def check(producer, device="cpu", vocabulary=101, dtype="bfloat16"):
    torch.manual_seed(0)
    return oracle.check(producer, device=device, vocabulary=vocabulary, dtype=dtype)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("sampler")
    build.build(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMPLER_BUILD", str(folder))
        yield kernel._library()


def test_the_oracles_generator_gives_random123s_known_answers():
    assert oracle.philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert oracle.philox(counter, key) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_the_edge_steps_draw_a_slots_first_and_last_ticket():
    slot = TICKETS // KEPT
    assert [oracle.ticket(0, step, 0) % slot for step in oracle.EDGE_STEPS] == [0, slot - 1]


def test_a_draft_worked_by_hand():
    draft = portable.produce(torch.tensor([[1.0, -torch.inf, 1.0, 1.0]]), torch.ones(1), 0, 0)
    assert draft.ids[0, :4].tolist() == [0, 2, 3, -1]
    assert draft.counts[0, :4].tolist() == [5592406, 5592405, 5592405, 0]
    # The first known answer above draws ticket 0x6627E8 = 6,694,888, which is the second slot's.
    assert (draft.tokens.item(), draft.flags.item()) == (2, 0)


def test_the_torch_producer_recovers_every_kind_of_target():
    details = check(portable.produce)
    assert set(details["targets_recovered"]) == {"full", "sparse", "disjoint", "equal", "same support"}
    assert 0 < details["worst_count_error"] < 1


def doubled_tickets(logits, temperatures, seed, step):
    draft = portable.produce(logits, temperatures, seed, step)
    return draft._replace(counts=2 * draft.counts)


def wide_tokens(logits, temperatures, seed, step):
    draft = portable.produce(logits, temperatures, seed, step)
    return draft._replace(tokens=draft.tokens.long())


def token_despite_flags(logits, temperatures, seed, step):
    draft = portable.produce(logits, temperatures, seed, step)
    return draft._replace(tokens=draft.tokens.clamp_min(0))


@pytest.mark.parametrize(
    ("producer", "reason"),
    [
        (faults.lost_mass, r"sum to 167772\d\d, not 16777216|sum to 167771\d\d, not 16777216"),
        (faults.wrong_temperature, "but the softmax at temperature 0.7 gives it"),
        (faults.biased_draw, r"but ticket 16[67]\d{5} belongs to"),
        (faults.off_by_one, "at the edge of a slot"),
        (faults.stuck_counter, "it drew token"),
        (faults.wrong_ties, r"slot \d+ holds id"),
        (faults.unflagged_nan, r"\(NaN first\): its flags are 0, not 1"),
        (doubled_tickets, "sum to 33554432"),
        (wide_tokens, "the outputs are"),
        (token_despite_flags, "it is flagged, yet has a token"),
    ],
)
def test_each_fault_is_rejected_for_its_own_reason(producer, reason):
    with pytest.raises(oracle.Rejected, match=reason):
        check(producer)


def test_the_frequency_test_allows_chance_and_no_more():
    coin = Law.from_weights([1, 1])
    oracle.check_fairness(Counter({0: 5200, 1: 4800}), coin)
    for seen in ({0: 5400, 1: 4600}, {0: 5000, 1: 4999, 2: 1}):
        with pytest.raises(oracle.Rejected, match="times in 10000"):
            oracle.check_fairness(Counter(seen), coin)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4), torch.ones(1), 0, 0), "logits must be"),
        ((torch.zeros(1, 0), torch.ones(1), 0, 0), "logits must be"),
        ((torch.zeros(1, 4).double(), torch.ones(1), 0, 0), "logits must be"),
        ((torch.zeros(2, 4), torch.ones(1), 0, 0), "one float32 for each row"),
        ((torch.zeros(1, 4), torch.ones(1), -1, 0), "seed and step"),
        ((torch.zeros(1, 4), torch.ones(1), 0, 2**64), "seed and step"),
    ],
)
@pytest.mark.parametrize("produce", [portable.produce, kernel.produce])
def test_bad_arguments_are_refused(produce, arguments, message):
    with pytest.raises(ValueError, match=message):
        produce(*arguments)


def test_the_kernel_builds_and_refuses_logits_in_host_memory(library):
    assert library.sampler_produce
    with pytest.raises(ValueError, match="the logits are on cpu"):
        kernel.produce(torch.zeros(1, 4), torch.ones(1), 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_kernel_passes_the_oracle(library, dtype):
    assert check(kernel.produce, "cuda", 9001, dtype)["worst_count_error"] < 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [0, 3, 200, 700])
def test_the_kernel_agrees_with_torch_at_every_block_size_and_layout(library, rows, dtype):
    torch.manual_seed(0)
    wide = torch.randn(rows, 70001, device="cuda").to(dtype)
    temperatures = 0.5 + torch.rand(2 * rows, device="cuda")[::2]
    for logits in (wide, wide[:, 3:-2], wide[:, ::2], wide[:, 1:6], wide[:, :700], wide[:1].expand(rows, -1)):
        got, wanted = (p(logits, temperatures, 2**64 - 1, 2**40) for p in (kernel.produce, portable.produce))
        assert torch.equal(got.ids, wanted.ids)
        assert torch.equal(got.tokens, wanted.tokens)
        assert torch.equal(got.flags, wanted.flags)
        assert ((got.counts - wanted.counts).abs() <= 1).all()
        assert (got.counts.sum(dim=1) == TICKETS).all()
