"""packmul check: its coverage, filters and failures, and the built-in suite on each device."""

import json
import os
import shlex

import gguf
import numpy as np
import pytest
from invoke import fails, packmul, report, require_vulkan, succeeds
from small_models import TENSORS, Type, write_gguf


def on_lavapipe(width):
    return {"env": {"LP_NATIVE_VECTOR_WIDTH": str(width)}, "release": True}


def reached(result, kind):
    return {entry["name"] for entry in result[kind] if entry["checks"]}


def cases_of(*depths):
    return {case["name"] for case in report("check", "--list")["cases"] if case["depth"] in depths}


FOR_PLAIN_FLOATS = ["vector_f32", "blocked_int16"]


def assert_all_passed(result, unreached=()):
    """Every route that the filters leave must have run, but for exactly those named."""
    assert result["passed"]
    assert result["failed"] == []
    assert sum(route["checks"] for route in result["routes"]) == result["checks"] > 0
    listed = {route["name"] for route in result["routes"]}
    assert listed - reached(result, "routes") == listed & set(unreached)
    bounds = {"f32": 1e-5, "f16": 1e-3, "int8": 1e-2}
    for route in result["routes"]:
        if route["checks"]:
            assert route["largest_error"] < 2 * bounds[route["precision"]]
        else:
            assert route["largest_error"] is None


@pytest.fixture(scope="module")
def default_run():
    return report("check")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("check") / "small.gguf"
    write_gguf(path, {**TENSORS, "blk.1.attn_q.weight": TENSORS["blk.0.attn_q.weight"]})
    return path


def test_the_suite_passes_on_the_cpu(default_run):
    assert_all_passed(default_run)
    assert reached(default_run, "cases") == cases_of("quick", "default")
    assert {"q4_K", "iq1_s", "mlx_mxfp8", "et_qcs4w", "bf16"} <= reached(default_run, "formats")


def test_quick_covers_every_route_format_and_case_on_vulkan(default_run):
    """lavapipe takes many seconds to compile a matrix kernel, so those get few cases here."""
    require_vulkan()
    options = ["check", "--quick", "--device", "vulkan"]
    result = report(*options, "--disable", "matrix", **on_lavapipe(256))
    assert_all_passed(result)
    assert reached(result, "formats") == reached(default_run, "formats")
    assert reached(result, "cases") == cases_of("quick")

    every_route = report(*options, "--case", "gather/bf16", **on_lavapipe(256))["routes"]
    matrix_routes = {route["name"] for route in every_route} - reached(result, "routes")
    if not matrix_routes:
        pytest.skip("the device has no matrix units")
    cases = "tiles/*,hard/one-tile,hard/outlier-1e7,hard/scale-sweep,experts/invalid,batch/grouped"
    routes = ",".join(matrix_routes)
    assert_all_passed(report(*options, "--route", routes, "--case", cases, **on_lavapipe(256)))


def test_each_kernel_on_the_driver_as_users_have_it(tmp_path):
    """Elsewhere tests/lavapipe/ specializes the shaders. Here the driver must."""
    require_vulkan()
    env = {"MESA_SHADER_CACHE_DIR": str(tmp_path)}
    if "PACKMUL_TEST_PLAIN_DRIVER" in os.environ:
        env["VK_DRIVER_FILES"] = os.environ["PACKMUL_TEST_PLAIN_DRIVER"]
    options = ["check", "--device", "vulkan", "--case"]
    routes = report(*options, "gather/bf16")["routes"]
    first_of = {route["family"]: route["name"] for route in reversed(routes)}
    kernels = ["vector_i8", "tiled_f32", "fragment", "staged_direct"]
    names = ",".join(first_of[family] for family in kernels if family in first_of)
    options += ["hard/one-tile", "-n", "2", "--route", names]
    assert_all_passed(report(*options, env=env, release=True))


def assert_unlisted_routes_pass(routes, *options):
    settings = on_lavapipe(256)
    settings["env"]["PACKMUL_VULKAN_ROUTES"] = routes
    result = report("check", "--device", "vulkan", "--route", routes, *options, **settings)
    assert_all_passed(result)
    assert reached(result, "routes") == set(routes.split(","))


def test_f32_tiles_of_eight_rows_and_tokens_a_thread():
    """The listed one needs more shared memory than lavapipe has, so half of it stands in."""
    require_vulkan()
    routes = "tiled_f32.8x8.16x8x1.w1x1,tiled_f32.8x8.8x16x1.w1x1"
    cases = ["--case", "tiles/wide,tiles/long", "--type", "f16,q4_K"]
    assert_unlisted_routes_pass(routes, "--disable", "matrix", *cases)


def test_tiles_with_an_odd_number_of_threads_along_a_side():
    """Their threads cannot form the squares that the listed tiles have."""
    require_vulkan()
    routes = "tiled_f32.4x4.16x3x1.w1x1,tiled_i8.16x4.3x8x1.w1x1"
    cases = ["--case", "tiles/wide", "--type", "q4_0"]
    assert_unlisted_routes_pass(routes, "--disable", "matrix", *cases)


def test_the_fenced_kernel():
    """lavapipe lists none of its routes, since every test of all routes would compile them."""
    require_vulkan()
    listed = report("check", "--device", "vulkan", "--case", "gather/bf16", **on_lavapipe(256))
    if not any(route["family"] == "fragment" for route in listed["routes"]):
        pytest.skip("the device has no matrix units")
    routes = "fenced.1x1.2x2x2.w1x1,fenced_f16.1x2.2x1x2.w1x1.e2"
    cases = ["--case", "tiles/wide,tiles/long", "--type", "iq4_xs,mxfp4,f16"]
    assert_unlisted_routes_pass(routes, *cases)


def test_a_subnormal_scale_of_normal_weights_is_not_flushed():
    """MXFP8's smallest scale is 2^-127, and its codes reach 448."""
    require_vulkan()
    options = ["--case", "formats/zero-weights", "--type", "mlx_mxfp8", "--device", "vulkan"]
    result = report("check", *options, "--route", "vector_f32*,direct_f16*", **on_lavapipe(256))
    shape = ["--type", "mlx_mxfp8", "-m", "83", "-n", "5", "-k", "768", "--device", "vulkan"]
    (product,) = report("explain", *shape, "--estimates", **on_lavapipe(256))["products"]
    assert_all_passed(
        result, unreached={c["route"] for c in product["candidates"] if c["declined"]}
    )
    families = {route["family"] for route in result["routes"] if route["checks"]}
    has_matrix_units = "matrix" in result["device"]["features"]
    assert families == ({"vector_f32", "direct_f16"} if has_matrix_units else {"vector_f32"})


@pytest.mark.parametrize(("width", "subgroup"), [(128, 4), (512, 16)])
def test_other_subgroup_sizes(width, subgroup):
    require_vulkan()
    options = ["--device", "vulkan", "--disable", "matrix", "--quick"]
    cases = "tiles/long,gather/bf16,limits/no-features,hard/subgroup,experts/invalid,thin/one-row"
    result = report("check", *options, "--case", cases, **on_lavapipe(width))
    assert_all_passed(result)
    if result["device"]["kind"] != "software_gpu":
        pytest.skip("only lavapipe can change its subgroup size")
    assert result["device"]["subgroup_size"] == subgroup


def test_a_saturated_gate_raises_no_false_alarm_in_any_format():
    result = report("check", "--full", "--case", "epilogue/gate-saturated")
    assert_all_passed(result)


def test_depths_widen_the_formats(default_run):
    def formats(*options):
        return reached(report("check", *options), "formats")

    everything = reached(default_run, "formats")
    assert formats("--case", "hard/x-3e5", "--quick") == {"q4_K"}
    assert formats("--case", "hard/x-3e5") == {"q4_K", "f16"}
    assert formats("--case", "hard/x-3e5", "--full") == everything
    assert formats("--case", "formats/short,formats/batch", "--quick") == everything


def test_filters():
    options = ["--case", "experts/l*,hard/pair-sum-127", "--route", "ref*", "-n", "2..4"]
    result = report("check", *options, "--type", "Q5_K,mlx_affine3_g64_f32")
    assert result["checks"] == 6
    assert reached(result, "formats") == {"q5_K", "mlx_affine3_g64_f32"}
    assert reached(result, "cases") == {"experts/long"}
    assert [route["name"] for route in result["routes"]] == ["reference"]


def test_a_route_that_no_case_reached_is_reported():
    result = packmul("check", "--case", "gather/*")
    assert result.returncode == 0
    assert b"not reached" in result.stdout
    assert b"no case reached" in result.stderr
    gathers = report("check", "--case", "gather/*")
    others = [route["name"] for route in gathers["routes"] if route["name"] != "gather"]
    assert_all_passed(gathers, unreached=others)
    with pytest.raises(AssertionError):
        assert_all_passed(gathers, unreached=others[1:])


def test_no_check_at_all_is_a_failure():
    result = packmul("check", "--case", "hard/pair-sum-127", "--type", "q4_K", "--json")
    assert result.returncode == 1
    assert not json.loads(result.stdout)["passed"]
    assert b"no check ran" in result.stderr


@pytest.mark.parametrize(
    ("options", "gathers"),
    [
        ([], 4),
        (["--all"], 5),
        (["--type", "q4_0", "--all"], 2),
        (["--tensor", "blk.?.attn_q.weight,blk.0.attn_q.bias"], 3),
    ],
)
def test_a_models_tensors(model, options, gathers):
    result = report("check", model, *options)
    assert_all_passed(result, unreached=FOR_PLAIN_FLOATS if "q4_0" in options else [])
    assert {case["name"]: case["checks"] for case in result["cases"]}["model/gather"] == gathers


def test_a_model_on_vulkan(model):
    require_vulkan()
    options = ["--device", "vulkan", "--quick", "--type", "q8_0", "-n", "9", "--disable", "matrix"]
    result = report("check", model, *options, **on_lavapipe(256))
    assert result["passed"]
    assert len(reached(result, "routes")) > 2


def model_with_a_nan(folder):
    weights = np.ones((6, 32), np.float32)
    weights[4, 9] = np.nan
    path = folder / "it's bad.gguf"
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("odd name", weights, raw_dtype=Type.F32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_failure_gives_the_command_that_repeats_it(tmp_path):
    path = model_with_a_nan(tmp_path)
    first = packmul("check", path, "--route", "reference", "--json")
    result = json.loads(first.stdout)
    assert first.returncode == 1
    assert result["failures"] == result["checks"] == len(result["failed"]) == 3
    failure = result["failed"][0]
    assert failure["failure"] == "the weights of row 4 are not finite"
    assert failure["command"] in first.stderr.decode()

    again = packmul(*shlex.split(failure["command"])[1:])
    assert again.returncode == 1
    assert b"FAILED: 1 of 1 checks" in again.stdout


def test_the_report_does_not_depend_on_the_threads(tmp_path):
    def outcome(threads, *options):
        result = json.loads(packmul("check", *options, "--threads", threads, "--json").stdout)
        return [result[key] for key in ("routes", "formats", "cases", "failed")]

    passing = ["--quick", "--case", "hard/[km]-*,experts/*"]
    assert outcome(1, *passing) == outcome(7, *passing)
    failing = model_with_a_nan(tmp_path)
    assert len(outcome(1, failing)[-1]) > 3
    assert outcome(1, failing)[-1] == outcome(7, failing)[-1]


def test_text_output():
    text = succeeds("check", "--case", "hard/one-tile", "--route", "reference").decode()
    assert "PASSED: 0 of 1 checks failed" in text
    assert "m=16 n=9 k=256, q6_K" in succeeds("check", "--list", "--case", "hard/one-*").decode()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--quick", "--full"], "not both"),
        (["--all"], "need MODEL"),
        (["--case", "hard/*,nothing"], "no case matches 'nothing'"),
        (["--route", "nothing"], "this device has"),
        (["--type", "q9_9"], "q9_9"),
        (["-n", "0"], "-n takes"),
    ],
)
def test_usage_errors(options, words):
    assert words in fails("check", *options, status=2)


def test_an_unknown_tensor(model):
    assert "output.weight" in fails("check", model, "--tensor", "outpt.weight")
