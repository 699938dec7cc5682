"""What a reply must look like, checked by llguidance. Nothing imports this until a request has a constraint."""

from sfumato.denoise.grammar.calls import Call, call_to
from sfumato.denoise.grammar.form import Form, Vocabulary, of_regex, of_schema, one_of
from sfumato.denoise.grammar.schema import read_schema

__all__ = ["Call", "Form", "Vocabulary", "call_to", "of_regex", "of_schema", "one_of", "read_schema"]
