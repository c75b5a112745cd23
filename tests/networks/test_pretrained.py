import json
import shutil

import numpy as np
import pytest
import torch
from builders import TUMOUR, dice, label_set
from monai.networks.nets import DenseNet121
from runs import edit
from safetensors.torch import save_file
from sparse_builders import sparse
from torch.nn import functional

import autoseg
from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid, whole
from autoseg.core.plans import Plan
from autoseg.data.phantoms import Phantom, write_phantom_dataset
from autoseg.inference import model_folder, reference_script
from autoseg.inference.cascade import slices_to_contour
from autoseg.inference.sliding_window import tile_size
from autoseg.networks import build_network, freeze
from autoseg.networks.pretrained import SYNTHETIC_STEMS, _resized, imagenet_start, synthetic_start, synthetic_weights
from autoseg.planning.imagenet import FILE_NAME, encoder_weights
from autoseg.planning.topology import lay_out
from autoseg.pretraining.__main__ import OUTPUTS, batches, pretext_loss, pretrain
from autoseg.runtime.devices import choose_device
from autoseg.runtime.tensor_files import read_tensors

PHANTOM = Phantom(shape=(10, 80, 80), spacing_mm=(5, 2, 2), tumour_radius_mm=(12, 16), hard_negatives=0, noise_hu=10)


@pytest.fixture(scope="module")
def densenet():
    """MONAI's DenseNet-121 with random weights and statistics, and those under torchvision's names."""
    torch.manual_seed(0)
    network = DenseNet121(spatial_dims=2, in_channels=3, out_channels=2)
    network(torch.randn(2, 3, 64, 64))
    return network.eval(), {name.replace(".layers.", "."): value for name, value in network.state_dict().items()}


@pytest.fixture(scope="module")
def weights_folder(densenet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imagenet")
    save_file(densenet[1], folder / FILE_NAME)
    return folder


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained") / "dataset"
    write_phantom_dataset(folder, training=4, test=1, phantom=PHANTOM)
    return folder


@pytest.fixture(scope="module")
def planned(dataset, weights_folder):
    folder = dataset.with_name("planned")
    return folder, autoseg.plan(dataset, folder, steps=600, folds=2, pretrained=weights_folder)


@pytest.fixture(scope="module")
def trained(planned):
    folder, plan = shutil.copytree(planned[0], planned[0].with_name("trained")), planned[1]
    edit(folder / "plan.json", steps=25, slices=plan.slices.model_dump() | {"steps": 20, "batch_size": 4})
    autoseg.train(folder, folds=["all"], device="cpu", report=False)
    return folder


def test_frozen_levels_keep_imagenets_weights_while_the_rest_learns(planned, trained, densenet):
    plan = planned[1].networks["slices"]
    first = imagenet_start(plan, TUMOUR, densenet[1])
    last = read_tensors(trained / "model" / "fold_all.slices.safetensors")
    kernels = [name for name, tensor in first.items() if tensor.ndim > 1]
    kept = {name.split(".")[1] for name in kernels if torch.equal(first[name], last[name])}
    moved = {name.split(".")[1] for name in kernels if not torch.equal(first[name], last[name])}
    assert (kept, moved) == ({"stem", "denseblock1"}, {"transition1", "denseblock2"})


def with_channels(plan, count):
    return plan.model_copy(update={"normalisation": plan.normalisation[:1] * count})


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_encoder_computes_what_densenet_121_does_for_a_grey_picture(planned, densenet, channels):
    plan = with_channels(planned[1].networks["slices"], channels)
    levels = (*plan.levels[:2], plan.levels[2].model_copy(update={"layers": 12}), *plan.levels[3:])
    plan = plan.model_copy(update={"levels": levels})
    network = build_network(plan, TUMOUR)
    network.load_state_dict(imagenet_start(plan, TUMOUR, densenet[1]), strict=False)
    grey = torch.randn(2, 1, 32, 48)
    with torch.no_grad():
        expected = densenet[0].features[:7](grey.expand(-1, 3, -1, -1))
        assert torch.allclose(freeze(network).encoder(grey.expand(-1, channels, -1, -1))[2], expected, atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_each_slice_is_contoured_by_itself(planned, axis):
    plan = planned[1].networks["slices"]
    stride, kernel = (tuple(np.roll(sides, axis).tolist()) for sides in ((1, 2, 2), (1, 3, 3)))
    turned = [level.model_copy(update={"stride": stride, "kernel": kernel}) for level in plan.levels]
    network = freeze(build_network(plan.model_copy(update={"levels": turned}), TUMOUR))
    image = torch.randn(2, 1, *np.roll((3, 32, 64), axis))
    assert torch.allclose(network(image).narrow(2 + axis, 1, 1), network(image.narrow(2 + axis, 1, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("spacing", "patch", "stride"),
    [((1, 1, 1), (32, 32, 32), (1, 1, 1)), ((4, 1, 1), (16, 80, 80), (1, 1, 1)), ((9, 1, 1), (1, 96, 96), (1, 2, 2))],
)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("family", SYNTHETIC_STEMS)
def test_the_synthetic_weights_serve_any_channels_spacing_and_labels(planned, spacing, patch, stride, channels, family):
    layout = lay_out(np.array(spacing), np.array(patch), 1, 2, stride)
    plan = Plan.model_validate(
        with_channels(planned[1], channels).model_dump() | vars(layout) | {"architecture": family}
    )
    labels, stored = label_set(a=1, b=2, c=3), synthetic_weights(family)
    network, weights = build_network(plan, labels), synthetic_start(plan, labels)
    assert not network.load_state_dict(weights, strict=False).unexpected_keys
    # In a deeper MSDenseNet, the coarsest pretrained level merges one more input.
    unfit = {name for name in stored if name.startswith("merges.2.") and len(plan.levels) > 4}
    assert len(weights) == len(stored) - len(unfit) + 1
    assert network.eval()(torch.randn(1, channels, *plan.patch_size)).isfinite().all()
    assert sum(tensor.nbytes for tensor in stored.values()) < 5e6


def test_a_flattened_kernel_does_the_same_to_a_constant_stack():
    kernel, plane = torch.randn(4, 2, 3, 3, 3), torch.randn(1, 2, 1, 8, 8)
    flat = _resized(kernel, torch.Size((1, 3, 3)), transposed=False)
    expected = functional.conv3d(plane.expand(-1, -1, 3, -1, -1), kernel)
    assert torch.allclose(functional.conv3d(plane, flat), expected, atol=1e-5)


@pytest.mark.parametrize("family", SYNTHETIC_STEMS)
def test_the_shipped_weights_are_those_that_the_command_trains(tmp_path, family):
    pretrain(tmp_path / "weights.safetensors", steps=2, batch_size=2, architecture=family)
    fresh, shipped = read_tensors(tmp_path / "weights.safetensors"), synthetic_weights(family)
    assert {name: each.shape for name, each in fresh.items()} == {name: each.shape for name, each in shipped.items()}


def test_resumed_pretraining_draws_the_same_batches():
    cpu = torch.device("cpu")
    *_, before, (images, clean, regions) = batches(range(8), 2, cpu)
    assert torch.equal(images, next(batches(range(7, 8), 2, cpu))[0]) and not torch.equal(images, before[0])
    blank = torch.zeros(len(images), OUTPUTS, *clean.shape[1:])
    informed = blank.index_copy(1, torch.tensor([0]), clean[:, None])
    assert pretext_loss(informed, clean, regions) < pretext_loss(blank, clean, regions)


def test_offline_the_planner_says_so_and_plans_without_imagenet(dataset, tmp_path, command):
    result = command("plan", dataset, "-o", tmp_path / "experiment", "--steps", 600, "--folds", 2)
    assert result.code == 0 and "--pretrained" in result.out + result.err
    plan = json.loads((tmp_path / "experiment" / "plan.json").read_text())
    assert plan["slices"] is None and plan["start"] == "synthetic"


def test_a_folder_with_other_weights_is_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / FILE_NAME)
    with pytest.raises(InputError, match="DenseNet-121"):
        encoder_weights(tmp_path)


def test_slices_are_contoured_around_every_suspicion_and_nowhere_else():
    maps = np.zeros((1, 40, 200, 200), np.float32)
    maps[0, 3:20, 20:50, 30:40], maps[0, 30, 190:, :5], maps[0, 38, 100, 100] = 0.9, 0.1, 0.01
    seen = np.zeros(maps.shape[1:], int)
    for box in slices_to_contour(sparse(maps), (1, 64, 64)):
        seen[box] += 1
    assert seen.max() == 1 and seen[2:21, 10:60, 20:50].all() and seen[29:32, 180:, :15].all()
    assert not seen[33:].any() and seen.mean() < 0.1
    assert slices_to_contour(sparse(0 * maps[:, :8]), (1, 64, 64)) == [whole((8, 200, 200))]


def test_a_model_with_slices_works_alone(trained, tmp_path):
    segmenter = model_folder.Segmenter(shutil.copytree(trained / "model", tmp_path / "model"), choose_device("cpu"))
    assert [member.network for member in segmenter.card.members] == ["denseunet", "slices"]
    (image, truth), grid = PHANTOM.draw(99), Grid.canonical(PHANTOM.shape, PHANTOM.spacing_mm)
    mask = segmenter.predict((image,), grid).mask
    assert 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.5


def test_the_slice_network_is_weighed_out_of_fold_and_exported(trained, tmp_path):
    assert max(autoseg.export(trained, onnx=tmp_path / "onnx").values()) < 1e-3
    assert (tmp_path / "onnx" / "fold_all.slices.onnx").exists()
    segmenter, image = model_folder.Segmenter(trained / "model", choose_device("cpu")), PHANTOM.draw(99)[0]
    own = segmenter.predict((image,), Grid.canonical(PHANTOM.shape, PHANTOM.spacing_mm)).mask
    found = reference_script.contour(tmp_path / "onnx", image[None], PHANTOM.spacing_mm)
    assert segmenter.card.slice_share > 0 and own.any() and dice(found > 0, own > 0) > 0.97
    folder = shutil.copytree(trained, tmp_path / "experiment")
    autoseg.train(folder, folds=[0], device="cpu")
    ensemble = json.loads((folder / "postprocessing.json").read_text())["ensemble"]
    assert len({each["dice"] for each in ensemble["candidates"][:3]}) == 3
    assert model_folder.read_card(folder / "model").slice_share == ensemble["choice"]["slice_share"]
    assert "50% slices" in (folder / "report.html").read_text()


@pytest.mark.parametrize("side", [100, 260, 400])
def test_a_stack_of_wide_slices_is_not_cut_in_its_plane(planned, side):
    depth, *plane = tile_size((8, side, side), planned[1].networks["slices"], 2 * side**2)
    assert depth <= 2 and min(plane) >= side


def test_the_main_networks_optimiser_and_transforms_do_not_reach_the_slices(planned):
    edits = {"optimiser": "adam", "learning_rate": 1e-4, "transforms": [{"name": "Rot90"}]}
    assert (
        Plan.model_validate(planned[1].model_dump() | edits).networks["slices"].training_digest
        == planned[1].networks["slices"].training_digest
    )


def test_a_recipe_that_needs_imagenet_is_refused_offline(planned, dataset, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps({"settings": {"slices": planned[1].slices.model_dump()}}))
    with pytest.raises(InputError, match="--pretrained"):
        autoseg.plan(dataset, tmp_path / "experiment", steps=2, folds=2, recipe=str(tmp_path / "recipe.json"))
