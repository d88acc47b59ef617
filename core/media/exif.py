"""When, where and with what a photo or a video was taken."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO

import pyarrow as pa
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from mmtool.core.media.images import open_image
from mmtool.core.media.video import opened
from mmtool.core.storage.names import printable

COLUMNS = {"taken": pa.timestamp("ms"), "camera": pa.string(), "latitude": pa.float64(), "longitude": pa.float64()}


def exif_values(
    source: BinaryIO | Image.Image, tags_of: Callable[[BinaryIO], Image.Exif] | None = None
) -> dict[str, Any]:
    """The values of the EXIF columns. A missing or damaged tag gives None, not an error."""
    values: dict[str, Any] = dict.fromkeys(COLUMNS)
    readers: list[Callable[[Image.Exif], Mapping[str, Any]]] = [_time, _camera, _position]
    with suppress(Exception):
        if isinstance(source, Image.Image):
            exif = source.getexif()
        else:
            exif = tags_of(source) if tags_of else open_image(source).getexif()
        for read in readers:
            with suppress(Exception):
                values |= read(exif)
        return values
    with suppress(Exception):
        values |= {} if isinstance(source, Image.Image) else _of_video(source)
    return values


def _of_video(file: BinaryIO) -> Mapping[str, Any]:
    """Only Apple's tag has the local time. The usual one is in UTC, and is 1904 or 1970 if the clock was never set."""
    with opened(file) as (container, _):
        tags = {name.lower().removeprefix("com.apple.quicktime."): text for name, text in container.metadata.items()}
    values = {**_camera({Base.Make: tags.get("make"), Base.Model: tags.get("model")})}
    if place := re.match(r"([-+]\d\d\.\d+)([-+]\d{3}\.\d+)", tags.get("location.iso6709") or tags.get("location", "")):
        values |= {"latitude": float(place[1]), "longitude": float(place[2])} if any(map(float, place.groups())) else {}
    for name in "creationdate", "creation_time", "date":
        with suppress(KeyError, ValueError):
            if (taken := datetime.fromisoformat(tags[name])).year > 1970:
                return values | {"taken": taken.replace(tzinfo=None, microsecond=0)}
    return values


def _time(exif: Image.Exif) -> Mapping[str, Any]:
    """The capture time on the camera's clock. The DateTime tag is not used: editors set it when saving."""
    for tag in Base.DateTimeOriginal, Base.DateTimeDigitized:
        numbers = re.findall(r"\d+", _text(exif.get_ifd(IFD.Exif).get(tag) or exif.get(tag)))
        with suppress(ValueError, TypeError):
            return {"taken": datetime(*map(int, numbers[:6]))}  # type: ignore[arg-type]
    return {}


def _camera(exif: Mapping[int, Any]) -> Mapping[str, Any]:
    make, model = _text(exif.get(Base.Make)), _text(exif.get(Base.Model))
    names_its_make = model.lower().startswith(make.lower().partition(" ")[0])
    return {"camera": (model if names_its_make else f"{make} {model}".strip()) or None}


def _position(exif: Image.Exif) -> Mapping[str, Any]:
    gps = exif.get_ifd(IFD.GPSInfo)
    latitude = _degrees(gps[GPS.GPSLatitude]) * {"N": 1, "S": -1}[_text(gps[GPS.GPSLatitudeRef])[0].upper()]
    longitude = _degrees(gps[GPS.GPSLongitude]) * {"E": 1, "W": -1}[_text(gps[GPS.GPSLongitudeRef])[0].upper()]
    has_fix = (latitude, longitude) != (0, 0) and _text(gps.get(GPS.GPSStatus)) != "V"
    is_valid = has_fix and abs(latitude) <= 90 and abs(longitude) <= 180
    return {"latitude": latitude, "longitude": longitude} if is_valid else {}


def _degrees(value: Any) -> float:
    """Some cameras write the seconds as 0/0, where the minutes have a fraction."""
    degrees, *fractions = map(float, value if isinstance(value, tuple) else (value,))
    return abs(degrees) + sum(part / 60.0**place for place, part in enumerate(fractions, 1) if not math.isnan(part))


def _text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return printable(text.partition("\0")[0].strip())
