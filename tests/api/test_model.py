"""`autoseg.Model`, and what loading a model folder refuses."""

import json
import os
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from builders import TUMOUR, dice, make_plan
from safetensors.torch import save_file

import autoseg
from autoseg import InputError, Model
from autoseg.data.phantoms import Phantom, write_phantom_dataset
from autoseg.inference.ensemble import Ensemble
from autoseg.runtime.devices import Device

SMALL = Phantom(shape=(14, 32, 36), spacing_mm=(4, 3, 2.5), tumour_radius_mm=(12, 16), hard_negatives=0, noise_hu=10)
EXACT = Device(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An experiment of one fold, on scans that are not stored in the working orientation."""
    root = tmp_path_factory.mktemp("model")
    write_phantom_dataset(root / "dataset", training=10, test=1, phantom=SMALL)
    for path in (root / "dataset").glob("*/*.nii.gz"):
        SimpleITK.WriteImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(path), "ASL"), path)
    autoseg.plan(root / "dataset", root / "experiment", steps=110, folds=2)
    autoseg.train(root / "experiment", folds=[0], device="cpu", report=False)
    return root / "experiment"


@pytest.fixture(scope="module")
def model(folder):
    return Model.load(folder, device="cpu")


@pytest.fixture
def path(folder):
    return folder.parent / "dataset/imagesTs/phantom_010_0000.nii.gz"


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder / "model", tmp_path / "model")


def array(image):
    return SimpleITK.GetArrayFromImage(image)


def edit(path, change):
    card = json.loads(path.read_text())
    change(card)
    path.write_text(json.dumps(card))


def test_an_image_gets_what_the_command_writes(model, folder, path, tmp_path):
    image = SimpleITK.ReadImage(path)
    contour = model.predict(image)
    (written,) = autoseg.predict(folder, path, tmp_path, save_probabilities=True, device="cpu")
    assert contour.mask.IsSameImageGeometryAs(image)
    assert np.array_equal(array(contour.mask), array(SimpleITK.ReadImage(written.path)))
    truth = array(SimpleITK.ReadImage(folder.parent / "dataset/labelsTs/phantom_010.nii.gz"))
    assert contour.expected_dice == pytest.approx(dice(array(contour.mask), truth), abs=0.1)
    assert contour.volumes_ml == {"tumour": pytest.approx(array(contour.mask).sum() * 0.03)} and not contour.flags
    (probabilities,) = (tmp_path / "probabilities").iterdir()
    np.testing.assert_allclose(array(contour.probabilities("tumour")), array(SimpleITK.ReadImage(probabilities)))


def test_an_array_lies_as_its_axes_say(model, path):
    image = SimpleITK.ReadImage(path)
    expected = array(model.predict(image).probabilities("tumour"))
    assert model.axes == "LSA"
    bare = model.predict(array(image), spacing=image.GetSpacing()[::-1], axes="LSA")
    np.testing.assert_allclose(bare.probabilities("tumour"), expected, atol=1e-5)
    stored = nibabel.load(path)
    turned = nibabel.as_closest_canonical(stored)
    found = model.predict(turned.get_fdata()[None], turned.header.get_zooms(), axes="RAS").probabilities("tumour")
    restored = nibabel.Nifti1Image(expected.T, stored.affine)
    np.testing.assert_allclose(found, nibabel.as_closest_canonical(restored).get_fdata(), atol=1e-5)


def test_channels_may_come_as_a_list_a_vector_or_a_fourth_axis(model, path):
    image = SimpleITK.ReadImage(path)
    for form in ([image], SimpleITK.Compose([image]), SimpleITK.JoinSeries([image])):
        mask = model.predict(form).mask
        assert mask.IsSameImageGeometryAs(image) and np.array_equal(array(mask), array(model.predict(image).mask))


def test_the_model_stays_loaded(copied, path):
    model = Model.load(copied, device="cpu")
    shutil.rmtree(copied)
    assert array(model.predict(SimpleITK.ReadImage(path)).mask).any()


def test_noise_of_the_right_size_and_range_is_flagged(model, path):
    image = SimpleITK.ReadImage(path)
    shuffled = np.random.default_rng(0).permutation(array(image).ravel()).reshape(array(image).shape)
    assert any("noisier" in flag for flag in model.predict(shuffled, image.GetSpacing()[::-1], axes="LSA").flags)


CUBE = np.zeros((8, 8, 8))


@pytest.mark.parametrize(
    ("image", "options", "phrase"),
    [
        (CUBE, {}, "spacing is None"),
        (CUBE, {"spacing": (1, 0, 1)}, "spacing is"),
        (CUBE[0], {"spacing": (1, 1, 1)}, "three axes"),
        ([CUBE, CUBE], {"spacing": (1, 1, 1), "axes": "SPL"}, "2 channel"),
        (CUBE, {"spacing": (1, 1, 1)}, "needs `axes`"),
        (CUBE, {"spacing": (1, 1, 1), "axes": "SIL"}, "three letters"),
        ("scan.nii.gz", {}, "takes files"),
        (SimpleITK.GetImageFromArray(CUBE), {"spacing": (1, 1, 1)}, "its own spacing"),
        (SimpleITK.GetImageFromArray(CUBE[0]), {}, "2 axes"),
    ],
)
def test_an_unclear_image_is_refused(model, image, options, phrase):
    with pytest.raises(InputError, match=phrase):
        model.predict(image, **options)


def test_a_contour_that_the_region_of_interest_cuts_is_flagged(copied, path):
    def narrow(card):
        card["plan"]["region_of_interest_mm"] = [12, 12, 12]
        card["postprocessing"]["labels"][0].update(lesion_ml=1, steps=[])

    edit(copied / "model.json", narrow)
    contour = Model.load(copied).predict(SimpleITK.ReadImage(path))
    assert 1 < contour.volumes_ml["tumour"] < 3 and "outside the region" in contour.flags[0]


def test_a_newer_format_is_refused_by_name(copied):
    edit(copied / "model.json", lambda card: card.update(format_version=7, novelty=True))
    with pytest.raises(InputError, match="format version 7") as refusal:
        Model.load(copied)
    assert len(refusal.value.faults) == 1


@pytest.mark.parametrize("pattern", ["model.json", "*.safetensors"])
def test_a_link_is_followed_only_within_the_folder(copied, pattern):
    link = next(copied.glob(pattern))
    link.symlink_to(link.rename(copied / "inside"))
    Model.load(copied)
    (copied / "inside").symlink_to((copied / "inside").rename(copied.parent / "outside"))
    with pytest.raises(InputError, match="link out of"):
        Model.load(copied)


@pytest.mark.parametrize("field", ["fold", "network"])
def test_a_member_cannot_name_a_path(copied, field):
    edit(copied / "model.json", lambda card: card["members"][0].update({field: "0/../../0"}))
    with pytest.raises(InputError, match=f"members.0.{field}"):
        Model.load(copied)


def test_weights_that_are_a_pickle_or_another_network_s_are_refused(copied, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = next(copied.glob("*.safetensors"))
    for write in (lambda: torch.save(Trap(), weights), lambda: save_file({"other": torch.zeros(1)}, weights)):
        write()
        with pytest.raises(InputError, match="is damaged"):
            Model.load(copied)
    assert not (tmp_path / "ran").exists()


def cramped(most_voxels):
    """A network that echoes its input as the tumour's logit, on a GPU with little memory."""

    def network(batch):
        if batch.numel() > most_voxels:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return torch.cat([torch.zeros_like(batch), batch], dim=1)

    return Ensemble([network], make_plan(), TUMOUR, EXACT)


def test_running_out_of_memory_ends_in_a_smaller_tile():
    image = np.random.default_rng(0).normal(size=(1, 50, 41, 37)).astype(np.float32)
    np.testing.assert_allclose(cramped(16**3)(image).dense(0), 1 / (1 + np.exp(-image[0])), atol=1e-5)
    with pytest.raises(torch.OutOfMemoryError):
        cramped(15**3)(image)
