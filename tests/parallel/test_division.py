"""A divided model computes what a whole one does. Ranks here are threads, which start at once, on real Gloo."""

import json
import queue
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8spec import LLM, Fp8SpecError, GenerationError
from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.doctor.variants import Recorder
from fp8spec.engine import loop as engine
from fp8spec.executor.runner import Runner
from fp8spec.kernels.formats import E4M3FN, FP8, INT8, INT8_ROTATED
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.select import select_kernels
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.models.loading import Loader
from fp8spec.parallel import group, leader
from fp8spec.parallel.group import Group
from fp8spec.startup.memory import GIB, Device
from fp8spec.startup.resolve import dry_run, resolve
from tests.helpers import published, tiny, workloads
from tests.helpers.support import generate, kl, prompt_logits
from tests.helpers.tiny import set_quantization

IDS = [(7 * i * i + 3) % 250 for i in range(70)]
WIDE = dict(intermediate_size=256)
MOE = dict(model_type="qwen3_moe", num_experts=6, num_experts_per_tok=3, moe_intermediate_size=128, **WIDE)


@pytest.fixture
def threads(monkeypatch, tmp_path_factory):
    """Engines get threads for ranks. Returns the list of all their runners."""
    runners, inboxes, following, pool = [], [], [], ThreadPoolExecutor(64)

    def follow(runner, inbox, folder):
        runner.step.target.ranks.connect(folder)
        try:
            while orders := inbox.get():
                for order in orders:
                    runner.execute(order)
        finally:
            runner.step.target.ranks._backend = None  # closes its sockets, so that a failure does not hang rank 0

    class Threads(Runner):
        def __init__(self, setup, kernels):
            self.group, self.inboxes, folder = Group(kernels, setup.target, 0), [], tmp_path_factory.mktemp("store")
            super().__init__(setup, kernels, self.group)
            runners.append(self)
            for rank in range(1, setup.target.ranks):
                own = select_kernels(setup.config.backend, setup.config.dtype)
                runners.append(Runner(setup, own, Group(own, setup.target, rank)))
                self.inboxes.append(queue.SimpleQueue())
                following.append(pool.submit(follow, runners[-1], self.inboxes[-1], folder))
            inboxes.extend(self.inboxes)
            self.group.connect(folder)

        def announce(self, orders):
            for inbox in self.inboxes:
                inbox.put(orders)

    monkeypatch.setattr(engine, "Leader", Threads)
    yield runners
    for inbox in inboxes:
        inbox.put(None)
    for future in following:
        future.result()


def write_blocked(folder, **sizes):
    """A checkpoint with a scale for each 128 x 128 weights, and scales that differ enough to show a mix-up."""

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            scales *= 1 + 3 * torch.rand_like(scales)
            tensors[name] = E4M3FN.round(blocks / scales).view(tensors[name].shape)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    path = Path(tiny.edit_weights(tiny.write_model(folder, **sizes), quantize)) / "config.json"
    scheme = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(quantization_config=scheme)))
    return str(folder)


def write_rotated(folder, format=INT8_ROTATED, **sizes):
    return tiny.write_quantized(
        tiny.write_model(folder / "source", **sizes), folder, format, centred=True, kv_scale=None
    )


@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [
        (2, dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True)),
        (3, dict(hidden_size=96, num_attention_heads=6, num_key_value_heads=3, model_type="qwen2")),  # 268 tokens
        (4, dict(attention_bias=True, **WIDE)),  # two ranks for each KV head
        (4, dict(mlp_only_layers=[0], **MOE)),
        (2, tiny.family("granite") | dict(attention_bias=True, mlp_bias=True)),
        (2, tiny.family("granitemoe") | dict(tie_word_embeddings=True)),
        (2, tiny.family("smollm3")),
    ],
)
def test_in_float32_the_logits_are_those_of_one_rank(threads, tmp_path, ranks, sizes):
    model = tiny.write_model(tmp_path, **sizes)
    one, many = (prompt_logits(LLM(model, dtype="float32", tensor_parallel_size=n), IDS) for n in (1, ranks))
    torch.testing.assert_close(many, one, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("write", "sizes", "options"),
    [
        (tiny.write_model, {}, dict(fp8_head=True, **workloads.FP8)),
        (tiny.write_model, MOE, workloads.FP8),
        (tiny.write_model, tiny.family("granitemoe"), workloads.FP8),
        (write_blocked, WIDE, {}),
        (write_blocked, MOE | dict(moe_intermediate_size=256), {}),
        (write_rotated, WIDE | dict(attention_bias=True, mlp_bias=True), {}),
        (write_rotated, MOE, {}),
    ],
    ids=["dense", "MoE", "granitemoe", "block scales", "MoE with block scales", "rotated", "rotated MoE"],
)
def test_two_ranks_score_as_one_within_fp8_noise(threads, tmp_path, write, sizes, options):
    exact = prompt_logits(LLM(tiny.write_model(tmp_path / "exact", **sizes), dtype="float32"), IDS)
    model = write(tmp_path / "model", **sizes)
    one, two = (prompt_logits(LLM(model, tensor_parallel_size=n, **options), IDS) for n in (1, 2))
    noise = statistics.median(map(kl, exact, one))  # a median, since a near tie may go to another expert
    apart = statistics.median(map(kl, one, two))
    assert apart < 1.5 * noise < 0.2
    # A rank scales a token by its own part of the inputs. Blocks are scaled alike however they are divided.
    # That shows in float32, where no rank's share of a sum is rounded.
    unrounded = (prompt_logits(LLM(model, tensor_parallel_size=n, dtype="float32", **options), IDS) for n in (1, 2))
    assert (statistics.median(map(kl, *unrounded)) < 1e-6) == (write is write_blocked)
    assert statistics.median(map(kl, exact, two)) < 1.5 * noise


@pytest.mark.parametrize("sizes", [WIDE, MOE | dict(moe_intermediate_size=256)], ids=["dense", "MoE"])
@pytest.mark.parametrize("inputs", ["dynamic", None], ids=["inputs by block", "weight-only"])
def test_ranks_round_block_and_weight_only_inputs_as_one_does(threads, tmp_path, sizes, inputs):
    """A scale per token would differ by rank. Few tokens, since one value that tips over disturbs all later ones."""
    model = write_blocked(tmp_path, **sizes)
    set_quantization(model, dict(quant_method="fp8", activation_scheme=inputs, weight_block_size=[128, 128]))
    one, two = (prompt_logits(LLM(model, dtype="float32", tensor_parallel_size=n), IDS[:9]) for n in (1, 2))
    assert len(threads) == 2
    torch.testing.assert_close(two, one, atol=2e-4, rtol=0)


@pytest.mark.parametrize("format", [FP8, INT8, INT8_ROTATED], ids=lambda format: format.name)
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_makes_up_for_the_mean_of_its_own_inputs(threads, tmp_path, format, ranks):
    model = write_rotated(tmp_path, format, attention_bias=True, **WIDE)
    whole = LLM(model, backend="reference").engine.runner.step.target.layers[1].matrices
    LLM(model, backend="reference", tensor_parallel_size=ranks)
    parts = [runner.step.target.layers[1].matrices for runner in threads]
    for name in ("out", "down"):
        assert torch.cat([part[name].input_mean for part in parts]).equal(whole[name].input_mean)
        torch.testing.assert_close(sum(part[name].bias for part in parts), whole[name].bias)
    for name in ("qkv", "gate_up"):
        assert all(part[name].input_mean.equal(whole[name].input_mean) for part in parts)
    gates_and_ups = torch.cat([part["gate_up"].bias.view(2, -1) for part in parts], 1)
    assert gates_and_ups.flatten().equal(whole["gate_up"].bias)


@pytest.mark.parametrize(("ranks", "heads"), [(2, [0, 1]), (4, [0, 0, 1, 1])])
def test_each_rank_balances_the_kv_heads_that_it_holds(threads, tmp_path, ranks, heads):
    model = tiny.write_quantized(tiny.write_model(tmp_path / "source", **WIDE), tmp_path, balanced=True)
    whole = LLM(model).engine.runner.step.target.layers[1].mixer.attention.key_balance
    LLM(model, tensor_parallel_size=ranks)
    parts = [runner.step.target.layers[1].mixer.attention.key_balance for runner in threads]
    assert torch.cat(parts).equal(whole[heads])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "backend", "sizes", "seeds"),
    [(2, "cpu", {}, range(4)), (4, "cpu", MOE, [4]), (2, "reference", {}, [101])],
    ids=["dense", "MoE", "reference"],
)
def test_any_mix_equals_each_request_alone(threads, tmp_path, monkeypatch, ranks, backend, sizes, seeds):
    monkeypatch.setattr(group, "SMALL", 6 * 128)  # so that a token meets both ways of summing
    target, draft = tiny.write_model(tmp_path / "target", **sizes), tiny.write_draft(tmp_path / "draft", **sizes)
    precision = workloads.FP8 | dict(tensor_parallel_size=ranks)
    events = workloads.check_one_answer(target, draft, backend, seeds, 6, longest_output=20, precision=precision)
    assert events["accepted"] and events["rejected"]


@pytest.mark.slow
def test_the_winners_of_the_parts_are_the_pick_of_the_whole(threads, target):
    """A bias of zero makes a row store its logits, which are then exchanged whole."""
    llm = LLM(target, tensor_parallel_size=2)
    for params in (dict(temperature=0), dict(temperature=1.0, seed=3)):
        plain, stored = (generate(llm, IDS, max_tokens=40, logit_bias=b, **params)[0].token_ids for b in (None, {5: 0}))
        assert plain == stored and min(plain) < tiny.VOCAB // 2 < max(plain)


@pytest.mark.parametrize("small", [0, group.SMALL])
def test_sums_are_in_rank_order_on_every_rank(tmp_path, monkeypatch, small):
    monkeypatch.setattr(group, "SMALL", small)
    config = EngineConfig("llama-3.2-1b", tensor_parallel_size=4)
    source = resolve(config, Device.named("mi300x"), weights=False).target
    products = torch.randn(4, 3, 5, 64, generator=torch.manual_seed(0))
    products[0, 0], products[1, 0] = 2.0**30, -(2.0**30)  # these cancel only if they meet first

    def total(shares):
        return sum(sum(share).bfloat16().float() for share in shares).bfloat16()

    def run(rank):
        ranks = Group(ReferenceKernels(), source, rank)
        ranks.connect(tmp_path)
        return ranks, ranks.sum(products[rank])

    for _, parts in list(ThreadPoolExecutor(4).map(run, range(4))):
        assert len(parts) == (4 if small else 1) and parts.dtype == torch.bfloat16
        assert sum(parts.float()).bfloat16().equal(total(products))
    assert not total(products).equal(total(products.flip(0)))


def test_no_exchange_returns_a_value_to_the_host():
    """Or a GPU could not capture it. Tensors on `meta` have no values to return."""
    config = EngineConfig("llama-3.1-70b", tensor_parallel_size=8)
    setup, meta, sent = resolve(config, Device.named("mi300x"), weights=False), torch.device("meta"), []

    def collective(received, own, *splits):
        sent.append(own.numel())
        return SimpleNamespace(wait=lambda: None)

    ranks = Group(TritonKernels("gfx942", meta, Recorder()), setup.target, 3)
    ranks._backend = SimpleNamespace(_allgather_base=collective, alltoall_base=collective)
    state, tiles = setup.allocate_state(meta), torch.empty(40, 126, device=meta)
    assert ranks.sum(torch.empty(2, 4, 8192, device=meta)).shape == (8, 4, 8192)
    assert ranks.sum(torch.empty(1, 4096, 8192, device=meta)).shape == (1, 4096, 8192)
    assert [part.shape for part in ranks.winners(tiles, tiles.int())] == [(40, 8)] * 2
    ranks.complete(state.logits[:40])
    ranks.agree(state, None)
    assert sent == [4 * 8192, 4096 * 8192, 4096 * 1024, 40 * 2, 40 * 128256 // 8, 2 * setup.limits.sequences]


def test_infinity_in_the_last_rank_s_cache_fails_one_request_on_all(threads, tmp_path):
    """The FP8 cache clamps it, so no other rank would ever see it."""

    def poison(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][200, 0] = 9
        tensors["model.layers.0.self_attn.v_proj.weight"][-1, 0] = 3e38

    model = tiny.add_kv_scales(tiny.edit_weights(tiny.write_model(tmp_path), poison))
    llm, safe = LLM(model, tensor_parallel_size=2, kv_cache_dtype="fp8"), dict(logit_bias={200: -100})
    with pytest.raises(GenerationError) as caught:
        generate(llm, [[5, 200, 6], [7, 8]], **safe)
    failed, spared = (result.outputs[0] for result in caught.value.results)
    assert failed.finish_reason == "error" and "NaN" in failed.stop_reason
    assert [spared] == generate(llm, [[7, 8]], **safe) and spared.finish_reason == "length"


@pytest.mark.parametrize("ranks", [2, 4])
def test_clipped_values_are_counted_once(threads, tmp_path, ranks):
    def inflate(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1024

    model = tiny.add_kv_scales(tiny.edit_weights(tiny.write_model(tmp_path, **WIDE), inflate))
    counts = set()
    for size in (1, ranks):
        llm = LLM(model, kv_cache_dtype="fp8", tensor_parallel_size=size, max_num_batched_tokens=16)
        prompt_logits(llm, IDS)
        counts.add(llm.engine.stats.clipped_values)
    assert len(counts) == 1 and counts.pop() > 100


def test_each_rank_allocates_the_plan(threads, tmp_path):
    model = tiny.write_model(tmp_path, tie_word_embeddings=True, **WIDE)
    plan = LLM(model, tensor_parallel_size=4, quantization="fp8", backend="reference").engine.memory
    assert len(threads) == 4
    for target in (runner.step.target for runner in threads):
        assert sum(layer.mixer.attention.cache.nbytes for layer in target.layers) == plan.parts["target KV pool"]
        weights = [weight for layer in target.layers for weight in layer.matrices.values()]
        held = sum(w.values.untyped_storage().nbytes() + w.scales.nbytes for w in weights)
        held += (
            target.embedding.values.nbytes
            + target.lm_head.values.nbytes
            + target.layers[0].mixer.attention.rotary.nbytes
        )
        assert held == pytest.approx(plan.parts["target weights"], rel=0.02)


def test_the_plan_for_llama_70b_on_eight_gpus():
    config = EngineConfig("llama-3.1-70b", tensor_parallel_size=8, speculative=SpeculativeConfig(model="llama-3.2-1b"))
    plan = resolve(config, Device.named("mi300x"), weights=False).memory
    assert plan.parts["target weights"] == pytest.approx((68.45e9 + 2.1e9) / 8 + 2.1e9, rel=0.01)
    assert plan.parts["target KV pool"] == plan.tokens * 80 * 2 * 128
    assert plan.parts["draft KV pool"] == plan.tokens * 16 * 2 * 8 * 64
    assert "each of 8 ranks on MI300X" in dry_run(config, "mi300x")
    plan.check_fits(plan.device)
    with pytest.raises(Fp8SpecError, match=r"has 100\.00 GiB free, but each rank needs 176\."):
        plan.check_fits(Device("MI300X", True, 192 * GIB, 100 * GIB))
    with pytest.raises(Fp8SpecError, match="same kind"):
        plan.check_fits(Device.named("mi325x"))


@pytest.mark.parametrize(
    ("write", "sizes", "ranks", "message"),
    [
        (tiny.write_model, WIDE, 3, "4 attention heads; sizes that work: 1, 2, 4$"),
        (tiny.write_model, dict(hidden_size=96, num_attention_heads=6), 3, "2 KV heads.*: 1, 2, 6$"),
        (tiny.write_model, MOE | dict(moe_intermediate_size=96), 4, r"96 inputs of \S+ into multiples of 32.*: 1, 2$"),
        (write_blocked, MOE | dict(num_experts=5), 2, r"128 inputs of \S+experts.0.down_proj .* block scales.*: 1$"),
        (
            write_blocked,
            dict(intermediate_size=256),
            4,
            r"256 inputs of \S+o_proj into multiples of 128, which its block scales need.*: 1, 2$",
        ),
        (write_rotated, MOE, 4, r"128 inputs of \S+experts.0.down_proj .* its rotation needs.*: 1, 2$"),
        (tiny.write_model, {}, 0, "at least 1"),
    ],
)
def test_what_does_not_divide_is_refused_before_any_rank_starts(tmp_path, monkeypatch, write, sizes, ranks, message):
    monkeypatch.setattr(leader, "Followers", None)
    with pytest.raises(Fp8SpecError, match=message):
        LLM(write(tmp_path, **sizes), tensor_parallel_size=ranks)


@pytest.mark.parametrize("write", [write_blocked, tiny.write_model], ids=["FP8", "rounded at load"])
def test_a_rank_touches_only_its_share_of_a_layer(tmp_path, write):
    config = EngineConfig(write(tmp_path, intermediate_size=1024), quantization="fp8", tensor_parallel_size=2)
    source = resolve(config, Device.measure(torch.device("cpu"))).target
    loader, mapped, touched = Loader(source, ReferenceKernels(), page_size=16, rank=1), {}, []

    def read(name, read=loader.reader.checkpoint.read):
        tensor = read(name)
        if name.endswith("proj.weight"):
            mapped[tensor.untyped_storage().data_ptr(), name] = tensor
        return tensor

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            files = {start for start, _ in mapped}
            for tensor in () if operation.is_view else tree_leaves(args):
                if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() in files:
                    touched.append(tensor.nbytes)
            return operation(*args, **kwargs or {})

    loader.reader.checkpoint.read = read
    with Watch():
        loader.layer(0, torch.empty(0))
    assert 2 * sum(touched) == sum(tensor.nbytes for tensor in mapped.values()) > 0


def assert_divides_exactly(model, ranks, **options):
    whole, divided = (
        LLM(model, dtype="float32", spec_method="none", tensor_parallel_size=n, **options) for n in (1, ranks)
    )
    torch.testing.assert_close(prompt_logits(divided, IDS), prompt_logits(whole, IDS), atol=2e-4, rtol=0)
    return divided.engine.runner.step.target


@pytest.mark.slow
@pytest.mark.parametrize("family", published.NEWER)
def test_every_family_divides_with_its_experts_sliced_or_dealt_out(threads, tmp_path, family):
    sizes = dict(linear_num_key_heads=4, linear_num_value_heads=8) if family.startswith("qwen3_5") else {}
    model = published.write_family(tmp_path, family, **sizes)
    for moe in assert_divides_exactly(model, 2).moe_blocks:
        assert moe.down.experts == moe.router.experts
    is_moe = family not in ("qwen3_5_text", "gemma3_text")
    for moe in assert_divides_exactly(model, 4, enable_expert_parallel=is_moe).moe_blocks:
        assert moe.down.experts == moe.router.experts // 4

    # On the CPU's kernels no expert's width divides by four, and a dense MLP's only with padding.
    options = dict(tensor_parallel_size=4, backend="cpu")
    llm = LLM(model, spec_model=None if family in published.WITH_MTP else model, spec_tokens=3, **options)
    assert ("expert parallelism" in str(llm.engine.setup)) == is_moe
    params = dict(temperature=4.0, seed=1, max_tokens=24)
    assert generate(llm, IDS, **params) == generate(LLM(model, spec_method="none", **options), IDS, **params)
    assert llm.engine.stats.accepted_tokens
    errors = sorted(map(kl, prompt_logits(LLM(model, dtype="float32"), IDS), prompt_logits(llm, IDS)))
    assert statistics.median(errors) < 1e-3


@pytest.mark.slow
def test_block_scales_and_mxfp4_divide_among_more_ranks_than_they_have_blocks(threads, tmp_path):
    source = published.write_family(tmp_path / "source", "deepseek_v3")
    blocks = published.round_in_blocks(source, tmp_path / "blocks", activation_scheme=None)
    dense, moe = (layer.feed_forward for layer in assert_divides_exactly(blocks, 4).layers)
    assert (dense.down.inputs, moe.shared.down.inputs, moe.down.experts) == (128, 128, 2)
    mxfp4 = published.round_to_mxfp4(published.write_family(tmp_path / "bf16", "gpt_oss"), tmp_path / "mxfp4")
    for dealt in (False, True):
        assert_divides_exactly(mxfp4, 2, enable_expert_parallel=dealt)


def test_expert_parallelism_needs_experts_that_can_be_dealt_out(target, tmp_path):
    with pytest.raises(Fp8SpecError, match="enable_expert_parallel needs a mixture of experts"):
        dry_run(EngineConfig(target, enable_expert_parallel=True))
    model = tiny.write_model(tmp_path, **MOE)
    with pytest.raises(Fp8SpecError, match=r"does not divide the model's 6 experts; sizes that work: 1, 2$"):
        dry_run(EngineConfig(model, enable_expert_parallel=True, tensor_parallel_size=4))


@pytest.mark.parametrize("format", [FP8, INT8_ROTATED], ids=lambda format: format.name)
def test_a_dense_mlp_of_any_width_is_padded_with_its_means_and_biases(threads, tmp_path, format):
    source = tiny.write_model(tmp_path / "source", mlp_bias=True)
    model = tiny.write_quantized(source, tmp_path / "out", format, centred=True)
    exact, whole, divided = LLM(source, dtype="float32"), LLM(model), LLM(model, tensor_parallel_size=4)
    assert divided.engine.runner.step.target.layers[0].feed_forward.down.inputs == 64  # the last rank has only zeros
    expected = prompt_logits(exact, IDS)
    assert kl(expected, prompt_logits(divided, IDS)) < 1.3 * kl(expected, prompt_logits(whole, IDS))


def test_an_mlp_that_is_one_unit_wide_counts_once(threads, tmp_path):
    model = tiny.write_model(tmp_path, intermediate_size=32)
    exact = prompt_logits(LLM(model, dtype="float32"), IDS)
    assert kl(exact, prompt_logits(LLM(model, tensor_parallel_size=2), IDS)) < 1e-3
