"""A YAML file as a tree of text. It keeps positions, and guesses no types: `no` is not False."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from opforge.core.errors import Location, SourceError

from .advice import for_key
from .source import MAX_BYTES, Snippet

MAX_DEPTH = 20
_TOO_DEEP = f"YAML may be nested at most {MAX_DEPTH} deep (a limit)"
_BYTES_PER_NODE = 16  # what an alias is charged for each, beside its text
# YAML forbids most of these, and takes the rest for line breaks that an editor does not show.
_CONTROL = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_NO_BREAK_AFTER_KEY = re.compile(r" *(- )?[\w:.]+:\xa0")
_ANCHOR = re.compile(r"&[\w-]+ +")
_ADVICE = {
    "nesting": _TOO_DEEP,
    "mapping values": "put text that holds ': ' in quotes, and indent keys alike",
    "expected ',' or '}'": "inside { }, put text that holds brackets in quotes",
    "expected key": "indent a mapping's keys alike, and quote a whole value or none of it",
    "expected ':'": "write 'key: value', and indent the lines after | further than their key",
    "cannot start any token": "put this text in quotes",
    "alphabetic or numeric": "put text that starts with * or & in quotes",
    "escape": "inside double quotes, write a backslash twice",
    "end of stream": "close the quote",
}

Items = dict[str, tuple[Node, Node]]  # by the key's text: the key, and the value


class YamlFile:
    """Aliases and merge keys are resolved. `root` is None when the file is empty."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self._anchors: dict[str, tuple[Node, int] | None] = {}  # with its size; None while open
        self._size = self._aliased_size = 0
        self.root = self._read()

    def mapping(self, node: Node, what: str, known: Collection[str] | None = None) -> Items:
        if not isinstance(node, MappingNode):
            raise self.error(node, f"{what} must be a mapping: indented 'key: value' lines")
        for key, value in node.value:
            if known is not None and key.value not in known:
                advice = for_key(key.value, known)
                if node.flow_style and is_empty(value):
                    advice = "; inside { }, put text that holds a comma in quotes"
                raise self.error(key, f"{what}: unknown key '{key.value}'{advice}")
        return {key.value: (key, value) for key, value in node.value}

    def snippet(self, node: Node, what: str) -> Snippet:
        """`[0, 1]` is a list to YAML and to Python alike, so it needs no quotes."""
        raw = self.text[node.start_mark.index : node.end_mark.index]
        place = self.locate(node.start_mark)
        if anchor := _ANCHOR.match(raw):
            raw, place = raw[anchor.end() :], place.shifted(anchor.end())
        if isinstance(node, SequenceNode) and node.flow_style:
            return Snippet(raw, raw, place)
        if not isinstance(node, ScalarNode):
            advice = "put it in quotes, or put | after the key and indent its lines below"
            raise self.error(node, f"{what} must be text; {advice}")
        if node.style in ("|", ">"):
            raw, place = raw.partition("\n")[2], Location(self.name, place.line + 1, 1)
        return Snippet(node.value, raw, place)

    def text_of(self, key: Node, value: Node) -> str:
        """An item as YAML that can be read alone: as it was written, if that has no alias."""
        indent = key.start_mark.column
        if key.start_mark.line < value.start_mark.line and _lies_in_order(value, key):
            lines = re.compile(rf".*((\n+ *#.*)*\n+ {{{indent + 1}}}.*)*")
            if block := lines.match(self.text, key.start_mark.index):
                return block.group().replace("\n" + " " * indent, "\n")
        events = [
            *(yaml.StreamStartEvent(), yaml.DocumentStartEvent(explicit=False)),
            *_events(MappingNode("", [(key, value)], flow_style=False)),
            *(yaml.DocumentEndEvent(explicit=False), yaml.StreamEndEvent()),
        ]
        return str(yaml.emit(events, width=MAX_BYTES, allow_unicode=True)).rstrip("\n")

    def locate(self, mark: object) -> Location:
        return Location(self.name, getattr(mark, "line", 0) + 1, getattr(mark, "column", 0) + 1)

    def error(self, node: Node | yaml.Event, cause: str) -> SourceError:
        return SourceError(self.locate(node.start_mark), cause)

    def _read(self) -> Node | None:
        if found := _CONTROL.search(self.text):
            place = Location.within(self.name, self.text, found.start())
            advice = "save the file as UTF-8" if found[0] == "\0" else "delete it"
            raise SourceError(place, f"there is a control character, {found[0]!a}; {advice}")
        events = yaml.parse(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        root = None
        try:
            for event in events:
                if isinstance(event, yaml.NodeEvent):
                    node = self._node(event, events, 1)
                    if root is not None and not is_empty(node):
                        raise self.error(node, "a second YAML document begins; delete the ---")
                    root = root if is_empty(node) else node
        except yaml.MarkedYAMLError as error:
            raise self._explained(error) from None
        return root

    def _explained(self, error: yaml.MarkedYAMLError) -> SourceError:
        problem = str(error.problem)
        starts_earlier = "end of stream" in problem or "expected ':'" in problem
        place = self.locate(error.context_mark if starts_earlier else error.problem_mark)
        lines = self.text.split("\n")[: place.line]
        line = "".join(lines[place.line - 1 :])
        strays = [n for n, text in enumerate(lines, 1) if _NO_BREAK_AFTER_KEY.match(text)]
        advice = next((f"; {text}" for words, text in _ADVICE.items() if words in problem), "")
        if "\t" in line[: len(line) - len(line.lstrip())]:
            return SourceError(place, "this line is indented with a tab; YAML needs spaces")
        if "\xa0" in line:
            advice = "; this line has a no-break space, so retype its spaces"
        elif strays:  # YAML read on past that line
            advice = f"; line {strays[0]} has a no-break space after its colon, so retype that"
        elif line.startswith("```"):
            advice = "; delete the Markdown fence"
        return SourceError(place, problem + advice)

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._aliased(event)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self.error(event, f"the YAML tag {event.tag} means nothing here; quote the text")
        before = self._size
        self._size += _BYTES_PER_NODE
        if event.anchor:
            self._anchors[event.anchor] = None
        node: Node
        start: Any = event.start_mark  # libyaml's, or Python's
        stop: Any = event.end_mark
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            node = ScalarNode("", event.value, start, stop, event.style)
        elif depth > MAX_DEPTH:
            raise self.error(event, _TOO_DEEP)
        else:
            inside = []
            while not isinstance(end := next(events), yaml.CollectionEndEvent):
                inside.append(self._node(end, events, depth + 1))
            stop = end.end_mark
            if isinstance(event, yaml.SequenceStartEvent):
                node = SequenceNode("", inside, start, stop, flow_style=event.flow_style)
            else:
                node = MappingNode(
                    "", self._merged(inside), start, stop, flow_style=event.flow_style
                )
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - before
        return node

    def _aliased(self, event: yaml.AliasEvent) -> Node:
        name = str(event.anchor)
        if name not in self._anchors:
            raise self.error(event, f"no anchor &{name} comes before this; quote it if it is text")
        if (anchored := self._anchors[name]) is None:
            raise self.error(event, f"*{name} lies inside its own anchor, so it would never end")
        node, size = anchored
        self._size += size
        self._aliased_size += size
        if self._aliased_size > MAX_BYTES:
            raise self.error(event, "YAML aliases may stand for at most 10 MB (a limit)")
        return node

    def _merged(self, inside: list[Node]) -> list[tuple[Node, Node]]:
        """A mapping's own keys win over those of `<<`, and earlier sources over later ones."""
        own: Items = {}
        inherited: Items = {}
        for key, value in zip(inside[::2], inside[1::2], strict=True):
            if not isinstance(key, ScalarNode):
                raise self.error(key, "a key must be plain text; put what has { } in quotes")
            if key.value == "<<":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    for name, item in self.mapping(source, "what << merges").items():
                        inherited.setdefault(name, item)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self.error(key, f"'{key.value}' was already given on line {first}; keep one")
            else:
                own[key.value] = key, value
        return list((inherited | own).values())


def is_empty(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.value


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _lies_in_order(node: Node, after: Node) -> bool:
    """Whatever an alias stands for lies earlier in the file."""
    follows = node.start_mark.index > after.start_mark.index
    return follows and all(_lies_in_order(child, after) for child in _children(node))


def _events(node: Node) -> Iterator[yaml.Event]:
    if isinstance(node, ScalarNode):
        style = "|" if "\n" in node.value else node.style or None
        yield yaml.ScalarEvent(None, None, (True, True), node.value, style=style)
        return
    is_list = isinstance(node, SequenceNode)
    start = yaml.SequenceStartEvent if is_list else yaml.MappingStartEvent
    has_lines = any("\n" in each.value for each in _children(node) if isinstance(each, ScalarNode))
    yield start(None, None, True, flow_style=getattr(node, "flow_style", None) and not has_lines)
    for child in _children(node):
        yield from _events(child)
    yield yaml.SequenceEndEvent() if is_list else yaml.MappingEndEvent()
