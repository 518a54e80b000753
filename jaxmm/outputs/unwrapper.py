"""Takes an answer out of the marks around it, in text that arrives in pieces."""

from jaxmm.outputs.stop_strings import StopStrings


class Unwrapper:
    """Only the mark that opens the text and the mark that ends it go. Any between them are text."""

    def __init__(self, opening: str, closing: str) -> None:
        self._opening = opening
        self._closing = StopStrings([closing])
        self._start: str | None = ""  # the text so far, while it is unclear whether it is wrapped
        self._is_wrapped = False
        self._end = ""  # a closing mark and the white space since, which may end the text

    @property
    def is_idle(self) -> bool:
        """Whether the text has begun with no mark, and so will pass unchanged."""
        return self._start is None and not self._is_wrapped

    def feed(self, text: str, last: bool) -> str:
        if self._start is not None:
            text = self._start + text
            self._start = None
            if text.lstrip().startswith(self._opening):
                self._is_wrapped = True
                text = text.lstrip().removeprefix(self._opening)
            elif self._opening.startswith(text.lstrip()) and not last:
                self._start = text
                return ""
        return self._before_end(text, last) if self._is_wrapped else text

    def _before_end(self, text: str, last: bool) -> str:
        shown = ""
        while text:
            if self._end and text.isspace():
                self._end += text
                break
            before, mark, text = self._closing.feed(text)
            shown += self._end + before
            self._end = mark or ""
        return shown + self._closing.flush() if last else shown
