"""URLs found in data, as items."""

from dataclasses import dataclass

from mmtool.core.sources.items import UNREADABLE_STAMP, Item
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import Access, has_hidden_value, is_web, without_secrets

MAX_URL = 8192


@dataclass(frozen=True)
class Links:
    fetch: bool = False
    allow_private: bool = False

    def item(self, url: str) -> Item:
        """The item for a URL. Its content is assumed not to change, so a rerun fetches only the URLs that failed."""
        name = without_secrets(url := url.strip())
        display_path, key = printable(name[:MAX_URL]), digest(name)
        if problem := self._refusal(url):
            return Item(display_path, key, UNREADABLE_STAMP, problem=problem)
        return Item(display_path, key, f"url-{key[:16]}", (Access(url, public_only=not self.allow_private),), name)

    def _refusal(self, url: str) -> str | None:
        if not is_web(url):
            return "it is a URL that mmtool does not fetch: only http and https are"
        if not self.fetch:
            return "it is a URL, which mmtool does not fetch without --fetch-urls"
        if has_hidden_value(url):
            return "a table does not keep the secret in its URL; for a redo, name the list that has it"
        return f"the URL is over the limit of {MAX_URL:,} characters" if len(url) > MAX_URL else None
