"""The tuner, with a fake clock, and the tile tables that it writes."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

from fp8spec.cli.main import app
from fp8spec.doctor.variants import Recorder, one_layer
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import FP8, INT8, INT8_ROTATED
from fp8spec.kernels.tensors import Activations, Items, Router, Weight
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.launch.base import weight_key
from fp8spec.kernels.triton.tiles import TARGETS, Table, Tile, table_path
from fp8spec.models.shapes import NAMED
from fp8spec.tune import problems, search
from fp8spec.tune.run import model_to_tune, store, tune
from tests.helpers.interpreter import interpreted

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0" / "gfx942.json"
START = Tile(up_to=16, rows=16, warps=2, stages=2, columns=32)


def best(start=START, seconds=lambda tile: 1.0, result=lambda tile: 0, allowed=lambda tile: True):
    """Search a made-up problem, whose only launch is its tile."""
    latest = []

    def launches(kernels, tile):
        latest[:] = [tile]
        return [tile]

    problem = SimpleNamespace(kernel="linear", launches=launches, result=lambda x: torch.tensor(result(x[0])))
    return search.search(problem, None, start, lambda work: seconds(latest[0]), lambda own, _: allowed(own[0]), list)


def wide_and_deep(tile):
    return 1 / (tile.columns * tile.unroll)


def test_search_combines_gains():
    assert best(seconds=wide_and_deep) == replace(START, columns=256, unroll=8)


def test_search_ignores_noise():
    assert best(seconds=lambda tile: 1.0 if tile == START else 0.99) == START


def test_a_faster_tile_with_other_bits_is_refused():
    assert best(seconds=wide_and_deep, result=lambda tile: tile.unroll > 2) == replace(START, columns=256, unroll=2)


def test_a_faster_tile_that_breaks_a_rule_is_refused():
    assert best(seconds=wide_and_deep, allowed=lambda tile: tile.columns < 128) == replace(START, columns=64, unroll=8)


@pytest.mark.parametrize(("up_to", "split"), [(64, True), (2048, False), (None, False)])
def test_only_small_batches_may_split(up_to, split):
    assert best(replace(START, up_to=up_to), seconds=lambda tile: 1.0 - tile.split / 2).split == split


@pytest.mark.slow
def test_the_compiler_vets_tiles():
    kernels = TritonKernels("gfx942", "meta")
    values, scales = kernels.fp8.quantize(torch.empty(256, 4096, device="meta"))
    weight, ints = kernels.pack(Weight(values, 256, 4096, scales, format=FP8)), scales.int()
    problem = problems.Problem("linear", lambda k: k.linear(Activations(values, scales), weight, Items(ints, ints)))
    good, too_big = (problem.launches(kernels, tile) for tile in (START, Tile(16, 256, 8, 2, unroll=4, columns=32)))
    refused = [replace(launch, arguments=launch.arguments | {"ROWS": 24}) for launch in good]
    search.compile_together("gfx942", good + too_big + refused)
    assert search.keeps_rules("gfx942", good)
    assert not search.keeps_rules("gfx942", refused)
    assert not search.keeps_rules("gfx942", too_big, baseline=good)
    assert search.keeps_rules("gfx942", good, baseline=too_big)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "kind"), [(FP8, "fp8"), (INT8_ROTATED, "int8")], ids=["fp8", "int8"])
@interpreted
def test_tuned_tiles_reach_the_table_and_keep_every_bit(weights, kind, tmp_path):
    """Each trial is faster than the last, so a tile is passed over only if its bits differ."""
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 512, "vocab_size": 200}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 512}
    kernels = TritonKernels("gfx942", "cpu")
    model = one_layer(config, kernels, 16, weights=weights, centred=True)
    start = Tile(32, 16, 4, 2, columns=256)
    kernels.table.kernels = {
        kernel: {"default": [start, replace(start, up_to=None)]} for kernel in kernels.table.kernels
    }
    clock = (0.5**tick for tick in range(1000))

    def timer(work):
        work()
        return next(clock)

    with patch.object(search, "CHOICES", dict(rows=(32,), split=(True,))):
        found = list(tune(model, kernels, problems.Workload(2, 270, 64), timer, lambda *_: True, list))
    assert len(found) == 6 and all(tile.rows == 32 for _, _, tiles in found for tile in tiles)
    for kernel, shape, tiles in found:
        kernels.table.kernels[kernel][shape] = tiles
    kernels.table.write(tmp_path / "table.json")
    table = Table.read(tmp_path / "table.json")
    assert table.pick("linear", f"{kind} 64x512", 8) == replace(start, rows=32, split=True)
    assert table.pick("linear", f"{kind} 64x512", 33) == replace(start, rows=32, up_to=None)
    assert table.pick("linear", f"{kind} 64x1024", 8) == start
    assert table.pick("attend", "fp8 cache, fp8 products, 2/1x64", 1).rows == 32


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (4, 4)])
def test_a_stack_of_experts_is_tuned_on_loads_that_pick_the_tile(experts, top_k):
    kernels = TritonKernels("gfx942", "meta", recorder := Recorder())
    matrix = torch.empty(experts * 64, 64, dtype=torch.bfloat16, device="meta")
    stack = kernels.pack(Weight(matrix, 64, 64, experts=experts))
    router = Router(Weight(matrix[:experts], experts, 64), top_k, True)
    for tile in kernels.table.tiles("linear", "default")[:4]:
        problem = problems.through_experts(kernels, router, stack, True, tile.up_to, problems.Workload())
        problem.call(kernels)
        assert (recorder[-1].name, recorder[-1].arguments["ROWS"]) == ("grouped", tile.rows)
        assert [launch.arguments["ROWS"] for launch in problem.launches(kernels, replace(tile, rows=256))] == [256]


def test_a_shape_falls_back_on_its_kind_and_then_on_the_default():
    names = "fp8 blocks 64x128", "fp8 blocks", "default"
    table = Table(None, {"linear": {name: [replace(START, warps=i)] for i, name in enumerate(names)}})
    shapes = "fp8 blocks 64x128", "fp8 blocks 8x64x128", "fp8 64x128"
    assert [table.pick("linear", shape, 1).warps for shape in shapes] == [0, 1, 2]


def test_a_released_table_serves_int8_with_its_default_tiles():
    kernels = TritonKernels("gfx942", "meta", recorder := Recorder())
    kernels.table = Table.read(RELEASED)
    values, scales = torch.empty(4096, 4096, dtype=torch.int8, device="meta"), torch.empty(4096, device="meta")
    weight, ints = kernels.pack(Weight(values, 4096, 4096, scales, format=INT8_ROTATED)), scales[:1].int()
    kernels.linear(Activations(values, scales), weight, Items(ints, ints))
    assert recorder[0].arguments["num_stages"] == 2  # the table has tuned FP8 of this shape to one stage
    assert search.keeps_rules("gfx942", recorder)


def test_a_quantized_folder_with_a_short_context_is_tuned_under_the_keys_that_serving_looks_up():
    scheme = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    config = NAMED["llama-3.2-1b"] | dict(quantization_config=scheme, max_position_embeddings=512, rope_scaling=None)
    kernels, workload = TritonKernels("gfx942", "meta", Recorder()), problems.Workload()
    jobs = problems.jobs(model_to_tune(config, kernels, workload, FP8), kernels, workload)
    assert [job.shape for job in jobs[::5]] == ["fp8 blocks 3072x2048", "bf16 cache, bf16 products, 32/8x64"]
    assert all(job.pose(tile.up_to).launches(kernels, tile) for job in jobs for tile in job.tiles)


def test_both_int8_formats_share_their_tiles():
    values = torch.empty(64, 128, dtype=torch.int8)
    keys = {weight_key(Weight(values, 64, 128, torch.ones(64), format=format)) for format in (INT8, INT8_ROTATED)}
    assert keys == {"int8 64x128"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_table_survives_a_rewrite(target, tmp_path):
    Table.read(table_path(target)).write(tmp_path / "table.json")
    assert (tmp_path / "table.json").read_text() == table_path(target).read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data["linear"]["default"][0].update(parts=2), "must set exactly"),
        (lambda data: data["head"]["default"][0].update(columns=64), "must set exactly"),
        (lambda data: data["attend"]["default"][0].update(segments=8), "must set exactly"),
        (lambda data: data["attend"]["default"].pop(), "up_to null"),
        (lambda data: data["linear"]["default"][0].update(rows=4), "rows is 4, but must be one of"),
        (lambda data: data["linear"]["default"][0].update(up_to="16"), "a whole number"),
        (lambda data: data["linear"]["default"][1].update(up_to=8), "must rise"),
        (lambda data: data["linear"]["default"][-1].update(split=True), "split only up to 1024"),
        (lambda data: data.update(version=2), "version 2"),
    ],
)
def test_a_table_cannot_name_what_fixes_the_order(edit, message, tmp_path):
    data = json.loads(table_path("gfx942").read_text())
    edit(data)
    (tmp_path / "table.json").write_text(json.dumps(data))
    with pytest.raises(Fp8SpecError, match=message):
        Table.read(tmp_path / "table.json")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Where an MI300X's tuned table goes."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "fp8spec" / "tiles").mkdir(parents=True)
    return folder / "gfx942-304.json"


def served(units=304):
    kernels = TritonKernels("gfx942", "meta", units=units)
    kernels.read_tuned_tiles()
    return kernels


def test_tuned_shapes_are_kept_in_the_cache_and_the_rest_stay_built_in(cache):
    built_in, tiles = table_path("gfx942").read_bytes(), [replace(START, up_to=None, warps=8)]
    for shape in ("fp8 64x128", "fp8 64x256"):
        store(served(), "a card", "linear", shape, tiles)
    assert json.loads(cache.read_text())["linear"].keys() == {"fp8 64x128", "fp8 64x256"}
    assert served().table.tiles("linear", "fp8 64x128") == tiles != served(units=38).table.tiles("linear", "fp8 64x128")
    assert served().table.tiles("linear", "default") == Table.read(table_path("gfx942")).tiles("linear", "default")
    assert table_path("gfx942").read_bytes() == built_in


def test_a_released_table_serves_from_the_cache_as_an_editor_may_save_it(cache):
    cache.write_text(RELEASED.read_text(), encoding="utf-8-sig", newline="\r\n")
    for kernel, shapes in Table.read(RELEASED).kernels.items():
        assert all(served().table.tiles(kernel, shape) == tiles for shape, tiles in shapes.items())


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 1, "linear": {"default": [3]}}'])
def test_a_damaged_table_is_named_and_left_alone(cache, text):
    cache.write_text(text)
    for action in (served, lambda: store(TritonKernels("gfx942", "meta"), "a card", "linear", "fp8 64x128", [START])):
        with pytest.raises(Fp8SpecError, match=r"gfx942-304.json is not a usable tile table"):
            action()
    assert cache.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama-3.2-1b", "--bf16", "--int8"], "give one"),
        (["absent"], "neither a folder nor"),
        (["llama-3.2-1b"], "needs a GPU"),
    ],
)
def test_the_command_refuses(monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Fp8SpecError, match=message):
        CliRunner().invoke(app, ["tune", *arguments], catch_exceptions=False)
