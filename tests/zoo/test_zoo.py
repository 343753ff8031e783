import struct

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional as reference

import trainmem as tm
from trainmem.zoo import augmentations, data
from trainmem.zoo.models import MODELS

IMAGES = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_jitter_and_blur_match_torchvision_image_by_image():
    factors = torch.linspace(0.6, 1.4, 18).view(3, 6, 1, 1, 1)
    jittered, blurred = (
        augmentations.jitter(IMAGES, *factors),
        augmentations.gaussian(IMAGES, factors[0]),
    )
    for index, image in enumerate(IMAGES):
        brightness, contrast, saturation = factors[:, index].flatten().tolist()
        expected = reference.adjust_contrast(
            reference.adjust_brightness(image, brightness), contrast
        )
        torch.testing.assert_close(
            jittered[index], reference.adjust_saturation(expected, saturation)
        )
        torch.testing.assert_close(blurred[index], reference.gaussian_blur(image, 3, brightness))


def test_weak_draws_a_crop_and_a_flip_for_each_image():
    padded = reference.pad(IMAGES[0], 4, padding_mode="reflect")
    crops = [padded[:, top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    known = {
        crop.numpy().tobytes(): i for i, crop in enumerate([*crops, *(c.flip(2) for c in crops)])
    }
    torch.manual_seed(0)
    drawn = [
        known[image.numpy().tobytes()]
        for image in augmentations.weak(IMAGES[:1].expand(2000, -1, -1, -1))
    ]
    assert len(set(drawn)) == len(known) and np.mean(np.array(drawn) > 80) == pytest.approx(
        0.5, abs=0.04
    )


def test_a_fifth_of_the_colour_images_turn_grey():
    torch.manual_seed(0)
    images = augmentations.color(IMAGES[:1, :, :8, :8].expand(2000, -1, -1, -1))
    assert (images[:, 0] == images[:, 1]).flatten(1).all(1).float().mean() == pytest.approx(
        0.2, abs=0.03
    )


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("mlp", 0.2),
        ("cnn", 0.1),
        ("resnet18", 11.2),
        ("vgg11", 9.3),
        ("mobilenet-v2", 2.4),
        ("vit-b", 85.3),
    ],
)
def test_backbones_have_their_known_sizes(name, millions):
    with torch.device("meta"):
        model = MODELS[name]((3, 32, 32), 100)
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 100)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


PIXELS = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(10) % 2


def npz(folder, x=PIXELS, y=LABELS, case=str, **changes):
    arrays = {"x_train": x[:6], "y_train": y[:6], "x_test": x[6:], "y_test": y[6:], **changes}
    np.savez(
        folder / "data.npz",
        **{case(name): value for name, value in arrays.items() if value is not None},
    )
    return folder / "data.npz"


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"x": PIXELS.transpose(0, 3, 1, 2)},
        {"x": PIXELS / 255},
        {"x": PIXELS.astype(float)},
        {"y": LABELS[:, None] + 1.0},
        {"y": np.array(["cat", "dog"])[LABELS]},
        {"case": str.upper},
    ],
)
def test_ordinary_npz_files_give_the_same_data(tmp_path, variant):
    x, y = data.from_path(npz(tmp_path, **variant)).datasets()[0][:]
    torch.testing.assert_close(x, torch.tensor(PIXELS[:6]).permute(0, 3, 1, 2) / 255)
    assert y.tolist() == LABELS[:6].tolist()


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"x_test": None}, "has no x_test"),
        ({"y": LABELS.astype(object)}, "plain arrays"),
        ({"y": np.eye(2)[LABELS]}, "one class a row"),
        ({"x": np.where(np.arange(10) == 7, np.nan, 0)[:, None]}, "Row 1 of the test inputs"),
        ({"y": LABELS / 3}, "not whole numbers"),
        ({"x": PIXELS / 100 - 1}, r"lie in \[0, 1\]"),
    ],
)
def test_npz_files_that_cannot_be_read_as_meant(tmp_path, variant, message):
    with pytest.raises(tm.InputError, match=message):
        data.from_path(npz(tmp_path, **variant))


@pytest.mark.parametrize("kind", [tm.histories.rows, tm.histories.order])
def test_bytes_give_the_histories_of_their_floats(kind):
    pixels = np.random.default_rng(0).integers(256, size=(60, 4, 4, 3), dtype=np.uint8)
    pixels, labels = pixels.transpose(0, 3, 1, 2), np.arange(60) % 2
    as_bytes, as_floats = (
        data.Data(x, labels, x, labels).datasets()[0] for x in (pixels, pixels / np.float32(255))
    )
    assert np.shares_memory(as_bytes.pixels.numpy(), pixels)
    drawn = (
        kind(train, k=2, batch_size=4, overlap=0.5, match=True)(np.random.default_rng(0))
        for train in (as_bytes, as_floats)
    )
    torch.testing.assert_close(*drawn, rtol=0, atol=0, check_stride=True)


def test_the_size_limit_counts_what_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_BYTES", 2 * PIXELS.size)
    assert data.from_path(npz(tmp_path)).classes == 2
    with pytest.raises(tm.InputError, match="use fewer rows"):
        data.from_path(npz(tmp_path, x=PIXELS > 127))  # as small a file, but held as floats


def write_images(folder, classes=("cat", "dog")):
    for index, pixels in enumerate(PIXELS):
        (folder / classes[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / classes[index % 2] / f"{index}.JPEG", format="png")


def test_image_folders_with_the_usual_litter(tmp_path):
    write_images(tmp_path / "Train")
    assert [len(part) for part in data.from_path(tmp_path / "Train")] == [8, 8, 2, 2]
    write_images(tmp_path / "val", ("dog", "dog"))
    (tmp_path / "Train" / ".ipynb_checkpoints").mkdir()
    (tmp_path / "Train" / "cat" / "._0.JPEG").write_text("not an image")
    found = data.from_path(tmp_path)
    assert found.y_train.tolist() == [0] * 5 + [1] * 5 and found.y_test.tolist() == [1] * 10
    assert np.array_equal(found.x_train[0], PIXELS[0].transpose(2, 0, 1))


def test_torchvisions_data_sets_from_files_in_place(tmp_path, monkeypatch):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 10, 28, 28) + PIXELS[:, :28, :28, 0].tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 10) + bytes(LABELS.tolist())
        )
    assert np.array_equal(
        data.built_in("fashion-mnist", tmp_path).x_test[:, 0, 2:30, 2:30], PIXELS[:, :28, :28, 0]
    )
    for part in ("train", "val"):
        write_images(tmp_path / "imagenette2-160" / part, ("n01440764", "n02102040"))
    assert data.built_in("imagenette", tmp_path).x_train.shape == (10, 3, 32, 32)

    def offline(*arguments, **named):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", offline)
    with pytest.raises(tm.InputError, match=r"Could not download cifar100.*\.npz"):
        data.built_in("cifar100", tmp_path)


def test_the_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(x))
    found = data.built_in("digits", None)
    pixels = np.concatenate([found.x_test, found.x_train])
    assert pixels.dtype == np.float32 and np.array_equal(pixels.reshape(-1, 64), x[rows] / 16)
    assert np.array_equal(np.append(found.y_test, found.y_train), y[rows])
