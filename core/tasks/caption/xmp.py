"""The description in an XMP sidecar, as digiKam, Lightroom and Immich read it. All else in the file is left alone."""

from typing import Any

from lxml import etree

_NAMESPACES = {"rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "dc": "http://purl.org/dc/elements/1.1/"}
_RDF, _DC = (f"{{{url}}}" for url in _NAMESPACES.values())
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/></x:xmpmeta>'.encode()


def description(data: bytes) -> str | None:
    """The description in the default language, or None if it is absent or empty. Raises ValueError if it is no XMP."""
    rdf = _rdf(data)
    paths = ("dc:description/rdf:Alt/rdf:li[@xml:lang='x-default']", "dc:description//rdf:li", "dc:description")
    texts = [*(element.text for path in paths for element in _all(rdf, path)), *_all(rdf, "@dc:description")]
    return next((str(text) for text in texts if text and text.strip()), None)


def with_description(data: bytes | None, text: str) -> bytes:
    rdf = _rdf(data or _EMPTY)
    for subject in rdf.findall(f"{_RDF}Description"):
        subject.attrib.pop(f"{_DC}description", None)
    subject = _child(rdf, f"{_RDF}Description", {f"{_RDF}about": ""})
    field = next(iter(_all(rdf, "dc:description")), None)
    field = etree.SubElement(subject, f"{_DC}description", nsmap=_NAMESPACES) if field is None else field
    field.text, languages = None, _child(field, f"{_RDF}Alt", {})
    if (default := next((entry for entry in languages if entry.get(_LANGUAGE) == "x-default"), None)) is None:
        languages.insert(0, default := etree.Element(f"{_RDF}li", {_LANGUAGE: "x-default"}))
    default.text = text
    return bytes(etree.tostring(rdf.getroottree(), encoding="utf-8"))


def _rdf(data: bytes) -> Any:
    try:
        root = etree.fromstring(data.rstrip(b"\0"), etree.XMLParser(resolve_entities=False, no_network=True))
        return next(root.iter(f"{_RDF}RDF"))
    except (etree.XMLSyntaxError, StopIteration) as error:
        raise ValueError("it is not an XMP file") from error


def _all(rdf: Any, path: str) -> list[Any]:
    return list(rdf.xpath(f"rdf:Description/{path}", namespaces=_NAMESPACES))


def _child(parent: Any, tag: str, attributes: dict[str, str]) -> Any:
    child = parent.find(tag)
    return etree.SubElement(parent, tag, attributes) if child is None else child
