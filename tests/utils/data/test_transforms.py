"""The transforms, against the same steps written with Pillow and PyTorch."""

import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

import distrt as flow
from distrt.utils.data import transforms as T
from distrt.utils.data.transforms import _numba_resize
from tests.layouts import S, make

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def noise(height, width):
    return np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def random_step(dice, image):
    """A transform, and what it must make of `image`."""
    height, width = dice.randint(1, 90), dice.randint(1, 90)
    kind = dice.choice(["resize", "resize", "crop", "flip"])
    if kind == "resize":
        code = dice.choice([Image.BILINEAR, Image.BICUBIC] * 3 + [Image.NEAREST, Image.LANCZOS])
        return T.Resize((height, width), code), image.resize((width, height), code)
    if kind == "crop":
        height, width = min(height, image.height), min(width, image.width)
        top, left = round((image.height - height) / 2), round((image.width - width) / 2)
        return T.CenterCrop((height, width)), image.crop((left, top, left + width, top + height))
    if dice.random() < 0.5:
        return T.RandomHorizontalFlip(1), image.transpose(Image.FLIP_LEFT_RIGHT)
    return T.RandomVerticalFlip(1), image.transpose(Image.FLIP_TOP_BOTTOM)


def test_any_chain_gives_the_bits_of_pillow_and_pytorch():
    assert _numba_resize.is_available()
    dice = random.Random(0)
    for _ in range(120):
        source = Image.fromarray(noise(dice.randint(1, 150), dice.randint(1, 150)))
        source = image = source.convert(dice.choice(["RGB"] * 6 + ["L", "RGBA", "P"]))
        steps = []
        for _ in range(dice.randint(0, 4)):
            step, image = random_step(dice, image)
            steps.append(step)
        assert T.Compose(steps)(source) == image
        raw = torch.tensor(planes(image))
        mean, std = (MEAN, STD) if image.mode == "RGB" else ([0.3], [0.7])
        normal = (raw / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
        for ending, want in [
            ([T.PILToTensor()], raw),
            ([T.ToTensor()], raw / 255),
            ([T.ToTensor(), T.Normalize(mean, std)], normal),
            ([T.Lambda(lambda x: x), T.ToTensor(), T.Lambda(abs), T.Normalize(mean, std)], normal),
        ]:
            found = T.Compose(steps + ending)(source)
            assert found.is_contiguous()
            np.testing.assert_array_equal(found.numpy(), want.numpy(), str(steps), strict=True)


def test_overrides_and_hooks_are_not_fused_away():
    class Halved(T.Normalize):
        def forward(self, tensor):
            return super().forward(tensor) / 2

    resize = T.Resize(2)
    resize.register_forward_hook(lambda module, args, image: image.crop((0, 0, 1, 1)))
    steps = T.Compose([resize, T.ToTensor(), Halved(0, 1)])
    assert steps(Image.new("L", (4, 4), 255)).tolist() == [[[0.5]]]


@pytest.mark.parametrize(
    ("transform", "size", "want"),
    [
        (T.Resize(256), (375, 500), (256, 341)),
        (T.Resize([4]), (11, 6), (7, 4)),
        (T.Resize(8, max_size=10), (6, 20), (3, 10)),
        (T.RandomCrop(5, pad_if_needed=True), (2, 9), (5, 5)),
        (T.RandomResizedCrop((3, 4)), (1, 200), (3, 4)),
    ],
)
def test_sizes(transform, size, want):
    assert transform(Image.new("RGB", size[::-1])).size == want[::-1]
    assert transform(flow.zeros(2, 3, *size)).shape == (2, 3, *want)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding(mode):
    pixels = noise(4, 5)
    fill = {"constant_values": 7} if mode == "constant" else {}
    want = np.pad(planes(pixels), [(0, 0), (2, 0), (1, 3)], mode, **fill)
    crop = T.RandomCrop((6, 9), padding=(1, 2, 3, 0), fill=7, padding_mode=mode)
    np.testing.assert_array_equal(planes(crop(Image.fromarray(pixels))), want)
    np.testing.assert_array_equal(crop(flow.tensor(planes(pixels))).numpy(), want)


def test_a_center_crop_pads_more_after_than_before():
    assert T.CenterCrop((1, 4))(flow.ones(1, 1)).tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_tensors(mode, antialias):
    pixels = planes(noise(17, 9))
    x = torch.tensor(pixels[None]).double()
    want = torch.nn.functional.interpolate(x, (5, 13), mode=mode, antialias=antialias)[0].numpy()
    resize = T.Resize((5, 13), T.InterpolationMode(mode), antialias=antialias)
    np.testing.assert_allclose(resize(flow.tensor(pixels).double()).numpy(), want, atol=1e-9)
    rounded = resize(flow.tensor(pixels))
    assert rounded.dtype is flow.uint8
    np.testing.assert_allclose(rounded.numpy(), want.clip(0, 255), atol=0.501)


def test_random_transforms_follow_the_seed_and_cover_their_range():
    image = Image.fromarray(np.arange(12, dtype=np.uint8).reshape(3, 4))
    steps = T.Compose([T.RandomCrop(2), T.RandomHorizontalFlip(0.25), T.PILToTensor()])

    def corners(transform):
        flow.manual_seed(1)
        return [tuple(transform(image)[0, 0].tolist()) for _ in range(300)]

    found = corners(steps)
    assert found == corners(pickle.loads(pickle.dumps(steps)))
    assert set(map(min, found)) == {0, 1, 2, 4, 5, 6}
    assert 50 < sum(left > right for left, right in found) < 100


def test_a_random_resized_crop_keeps_to_its_scale_and_ratio():
    flow.manual_seed(0)
    places = flow.tensor(np.indices((100, 120)))
    crop = T.RandomResizedCrop(120, (0.2, 0.5), (1, 2), T.InterpolationMode.NEAREST)
    heights, widths = np.transpose([np.ptp(crop(places).numpy(), (1, 2)) + 1 for _ in range(100)])
    areas, ratios = heights * widths / 12000, widths / heights
    assert [areas.min(), areas.max()] == pytest.approx([0.2, 0.5], abs=0.02)
    assert [ratios.min(), ratios.max()] == pytest.approx([1, 2], abs=0.08)


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 3])
def test_ranks_transform_a_global_batch_alike(dim):
    batch = np.random.default_rng(0).random((3, 3, 9, 7))
    crops = [T.RandomCrop(6, 2, padding_mode="reflect"), T.RandomResizedCrop(4)]
    steps = T.Compose([*crops, T.RandomVerticalFlip(), T.Normalize(MEAN, STD)])
    flow.manual_seed(0)
    want = steps(flow.tensor(batch)).numpy()
    flow.manual_seed(flow.env.get_rank())
    np.testing.assert_allclose(steps(make(batch, S(dim))).numpy(), want, atol=1e-12)


def test_only_bytes_are_scaled():
    deep = Image.fromarray(np.array([[40000]], np.uint16))
    assert T.ToTensor()(deep).tolist() == T.PILToTensor()(deep).tolist() == [[[40000]]]
    assert T.ToTensor()(Image.new("1", (1, 1), 1)).tolist() == [[[1.0]]]
    assert T.ToTensor()(np.full((1, 1, 2), 3.0)).tolist() == [[[3.0]], [[3.0]]]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: T.Resize(0), ValueError, "positive"),
        (lambda: T.Resize(2.5), TypeError, "integer"),
        (lambda: T.Resize((2, 2), max_size=3), ValueError, "max_size"),
        (lambda: T.Resize(2, "sharp"), TypeError, "InterpolationMode"),
        (lambda: T.Resize(2)(np.ones((3, 3))), TypeError, "not ndarray"),
        (lambda: T.Resize(2, Image.BOX)(flow.ones(3, 3)), NotImplementedError, "Pillow images"),
        (lambda: T.RandomCrop(4)(flow.ones(3, 5)), ValueError, "pad_if_needed"),
        (lambda: T.RandomHorizontalFlip(2), ValueError, "from 0 to 1"),
        (lambda: T.Normalize(0, [1, 0]), ValueError, "zero"),
        (lambda: T.Normalize(0, 1)(Image.new("L", (1, 1))), TypeError, "ToTensor first"),
        (lambda: T.Normalize(MEAN, STD)(flow.ones(1, 2, 2)), ValueError, "1 channels"),
        (lambda: T.Compose([T.ToTensor]), TypeError, r"ToTensor\(\)"),
    ],
)
def test_errors(call, error, text):
    with pytest.raises(error, match=text):
        call()
