import io
import json
import struct
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from mmtool.core import ItemError
from mmtool.core.media.clips import duration_of, read_clip
from mmtool.core.media.pieces import Clip
from mmtool.core.media.video import frame_numbers, read_video
from mmtool.core.storage.kinds import VIDEOS
from tests.captioning import caption
from tests.helpers import cli, footer, json_rows, paint, rows
from tests.reference import Reference, answer_of


def film(path, count=100, codec="libx264", rotation=0, pace=lambda number: number, rate=5, **options):
    """Each frame has its own shade, and a white top left corner."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, width=64, height=48, options={"g": "12", **options})
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(count):
            pixels = np.full((48, 64, 3), 2 * number, np.uint8)
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = pace(number), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path).read_bytes()


def every_frame(path):
    with av.open(path) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def test_frames_are_evenly_spaced_with_the_first_and_the_last():
    assert frame_numbers(100, 8) == [0, 14, 28, 42, 57, 71, 85, 99]
    assert frame_numbers(3, 5) == [0, 0, 1, 2, 2]
    assert frame_numbers(100, 1) == [0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mov", {"count": 3}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.mkv", {"rate": 30}),
        ("open-gop.mp4", {"x264-params": "open-gop=1:bframes=5:b-adapt=0:scenecut=0"}),
    ],
)
@pytest.mark.parametrize("wanted", [1, 8, 30])
def test_seeking_finds_the_frames_that_full_decoding_does(name, options, wanted):
    data, frames = film(name, **options), every_frame(name)
    expected = [frames[number].tobytes() for number in frame_numbers(len(frames), wanted)]
    assert [frame.tobytes() for frame in read_video(io.BytesIO(data), wanted).frames] == expected


def test_a_phones_rotation_is_applied():
    video = read_video(io.BytesIO(film("a.mov", 2, rotation=-90)), 1)  # a quarter turn clockwise
    assert (video.width, video.height) == (48, 64)
    assert min(video.frames[0].getpixel((44, 4))) > 200


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
def test_a_cut_video_is_an_error(name):
    data = film(name)
    with pytest.raises(ItemError, match="video"):
        read_video(io.BytesIO(data[: len(data) * 2 // 3]), 8)


def test_without_the_extra_the_error_row_names_it(swatch, monkeypatch):
    film("a.mp4", 2)
    monkeypatch.setitem(sys.modules, "av", None)
    swatch.caption("a.mp4", status=3)
    assert "pip install '.[video]'" in rows()[0]["error"]


@pytest.mark.parametrize("name", ["gemma3", "llava_next"])
def test_a_model_without_a_video_path_gets_the_frames_as_images(name, tiny_model):
    film("a.mp4")
    frames, reference = every_frame("a.mp4"), Reference(tiny_model(name))
    options = ["--frames", 3, "--max-new-tokens", 12, "--detail", "high", "--precision", "float32", "-p", "Go"]
    (row,) = json_rows(cli("caption", ".", "-m", tiny_model(name), "-o", "-", *options).stdout)
    assert answer_of(row) == reference.answer(reference.inputs([frames[0], frames[50], frames[99]], "Go"), 12)


def video_answer(reference, path, numbers, limit, **options):
    with av.open(path) as container:
        rate = float(container.streams.video[0].average_rate)
    frames = every_frame(path)
    facts = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate, "frames_indices": numbers}
    turns = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "Go"}]}]
    text = reference.processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = reference.processor(
        text=text,
        videos=[np.stack([frames[number] for number in numbers])],
        video_metadata=[facts],
        do_sample_frames=False,
        return_tensors="pt",
        **options,
    )
    return reference.answer(inputs, limit)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_plain", "smolvlm"])
def test_a_video_takes_the_models_video_path_beside_images(name, tiny_model):
    film("a.mp4", rate=1)
    film("b.avi", 40, "mpeg4", rate=25)
    paint("c.png", 99, (60, 60))
    reference, limit = Reference(tiny_model(name)), 12
    job = ".", "--frames", 3, "--max-new-tokens", limit, "--detail", "high", "-p", "Go"
    found, _ = caption(tiny_model(name), *job)
    assert found["a.mp4", "Go"] == video_answer(reference, "a.mp4", [0, 50, 99], limit)
    assert found["b.avi", "Go"] == video_answer(reference, "b.avi", [0, 20, 39], limit)
    assert found["c.png", "Go"] == caption(tiny_model(name), "c.png", *job[1:])[0]["c.png", "Go"]


@pytest.mark.parametrize("wanted", [1, 3, 8, 30])
def test_at_a_varying_rate_each_frame_is_the_one_on_show_at_its_moment(wanted):
    data, frames = film("a.mkv", 21, pace=lambda number: number**2), every_frame("a.mkv")
    video, ticks = read_video(io.BytesIO(data), wanted), np.linspace(0, 400, wanted)
    assert video.times == pytest.approx(ticks / 5)
    assert [frame.tobytes() for frame in video.frames] == [frames[int(tick**0.5)].tobytes() for tick in ticks]


@pytest.mark.parametrize("spoilt", [5, 14, 99])
def test_a_frame_that_cannot_be_decoded_gives_way_to_its_neighbour(spoilt):
    data = film("a.mp4", bf="0")
    with av.open("a.mp4") as container:
        start = [packet.pos for packet in container.demux()][spoilt]
    video = read_video(io.BytesIO(data[:start] + b"\x7f\xff\xff\xff" + data[start + 4 :]), 8)
    shades = [frame.getpixel((40, 40))[0] for frame in video.frames]
    assert shades == pytest.approx([2 * number for number in frame_numbers(100, 8)], abs=6)


def test_a_videos_features_and_its_cap(tiny_model):
    film("a.mp4")
    model, job = tiny_model("qwen3_vl"), ("--frames", 4, "-p", "Go", "--max-new-tokens", 12)
    found, _ = caption(model, "a.mp4", *job, "--max-pixels", 4096, "--save-features", "features.parquet")
    size = {"shortest_edge": 56 * 56, "longest_edge": 4 * 4096}
    assert found["a.mp4", "Go"] == video_answer(Reference(model), "a.mp4", [0, 33, 66, 99], 12, size=size)
    assert caption(model, "features.parquet", *job)[0] == found


def test_a_table_of_frames_as_images_resumes_that_way(tiny_model):
    film("a.mp4", 3)
    film("b.mp4")
    job = "caption", "-m", tiny_model("qwen3_vl"), "--frames", 3, "-p", "Go", "--precision", "float32"
    job += "--max-new-tokens", 12, "--detail", "high"
    cli(*job, "a.mp4")
    table, older = pq.read_table("captions.parquet"), footer()
    assert older.pop("video") == "native"
    pq.write_table(table.replace_schema_metadata({"mmtool": json.dumps(older)}), "captions.parquet")
    cli(*job, "a.mp4", "b.mp4")
    frames, reference = every_frame("b.mp4"), Reference(tiny_model("qwen3_vl"))
    expected = reference.answer(reference.inputs([frames[0], frames[50], frames[99]], "Go"), 12)
    assert answer_of(rows()[1]) == expected != video_answer(reference, "b.mp4", [0, 50, 99], 12)


def test_too_many_frames_are_reported_with_the_numbers(tiny_model, swatch, monkeypatch):
    film("a.mp4")
    paint("a.png", 1)
    result = cli("caption", "a.mp4", "-m", tiny_model("llava"), "-o", "-", "--frames", 200, status=3)
    assert "context is 2,048; use fewer than its 200 images" in result.stdout
    monkeypatch.setattr("tests.plugin.mmtool_swatch.Swatch.input_limit", 4)
    swatch.caption("a.mp4", "a.png", status=3)
    message = "the item has 8 images or frames, and the model takes at most 4; for a video, lower --frames"
    assert [row["error"] for row in rows()] == [message, None]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.avi", "mpeg4", {}),
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.avi", "libx264", {}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("a.vob", "mpeg2video", {}),
        ("a.m2v", "mpeg2video", {"bf": "2"}),
        ("a.mts", "libx264", {}),
        ("a.ts", "mpeg2video", {"bf": "2"}),
        ("a.wmv", "wmv2", {}),
        ("a.flv", "flv", {}),
        ("a.flv", "libx264", {}),
        ("a.3gp", "mpeg4", {}),
        ("a.ogv", "libvpx", {}),
    ],
)
def test_older_containers_give_the_frames_that_full_decoding_does(name, codec, options):
    data, frames = film(name, codec=codec, rate=25, **options), every_frame(name)
    expected = [frames[number].tobytes() for number in frame_numbers(100, 8)]
    assert [frame.tobytes() for frame in read_video(io.BytesIO(data), 8).frames] == expected
    assert VIDEOS.includes(name)


def test_recordings_that_were_joined_are_one_video():
    data = film("a.ts", 30, rate=25) + film("b.ts", 90, rate=25)
    frames = every_frame("a.ts") + every_frame("b.ts")
    expected = [frames[number].tobytes() for number in frame_numbers(120, 5)]
    assert [frame.tobytes() for frame in read_video(io.BytesIO(data), 5).frames] == expected


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("across", [1, -1])
@pytest.mark.parametrize("down", [1, -1])
def test_every_display_matrix(swaps, across, down):
    """ISO 14496-12: a point (x, y) is shown at (a x + c y, b x + d y)."""
    data = bytearray(film("a.mp4", 2))
    a, b, c, d = (0, down, across, 0) if swaps else (across, 0, 0, down)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(65536 * one for one in (a, b, 0, c, d)))
    stored = np.asarray(every_frame("a.mp4")[0])
    expected = (stored.swapaxes(0, 1) if swaps else stored)[::down, ::across]
    video = read_video(io.BytesIO(data), 1)
    assert np.array_equal(video.frames[0], expected)
    assert (video.height, video.width) == expected.shape[:2]


@pytest.mark.parametrize(
    ("transfer", "signal", "expected"),
    # BT.2408's levels: an 18% grey card is 26 cd/m2, or 0.128 of reference white, which is 100 in sRGB.
    [(16, 0.38, 100), (18, 0.38, 100), (16, 0.58, 231), (18, 0.75, 231), (16, 0.0, 0), (16, 1.0, 255)],
)
def test_hdr_greys_have_their_reference_levels(transfer, signal, expected):
    with av.open("a.mkv", "w") as file:
        stream = file.add_stream("ffv1", rate=5, width=64, height=64, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.color_primaries, codec.color_trc, codec.colorspace, codec.color_range = 9, transfer, 9, 1
        frame = av.VideoFrame(64, 64, "yuv420p10le")
        for plane, value in zip(frame.planes, (round(64 + 876 * signal), 512, 512), strict=True):
            plane.update(np.full(plane.buffer_size // 2, value, "<u2").tobytes())
        file.mux([*stream.encode(frame), *stream.encode()])
    with open("a.mkv", "rb") as file:
        assert read_video(file, 1).frames[0].getpixel((9, 9)) == pytest.approx([expected] * 3, abs=2)


def test_clips_reach_the_end_of_an_mp4_whose_rate_varies():
    data = film("a.mp4", 54, rate=25, pace=lambda number: number if number < 50 else [75, 100, 125, 249][number - 50])
    assert duration_of(io.BytesIO(data)) >= 9.96


def test_a_clip_never_shows_the_frames_of_a_later_one():
    data = film("a.mp4", g="50", bf="0", sc_threshold="0")
    with av.open("a.mp4") as container:
        start = next(container.demux()).pos
    file = io.BytesIO(data[:start] + b"\x7f\xff\xff\xff" + data[start + 4 :])
    with pytest.raises(ItemError, match="cannot be decoded"):
        read_clip(file, Clip(0, 3), 1, None)
    assert read_clip(file, Clip(12, 16), 1, None).frames[0].getpixel((40, 40))[0] == pytest.approx(140, abs=4)
