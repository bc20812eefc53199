"""Gin's parser, which it does not document. It alone gives bindings one by one."""

from gin.config import ParserDelegate as ReferenceMaker
from gin.config_parser import BindingStatement, ConfigParser, IncludeStatement, ParserDelegate

__all__ = [
    "BindingStatement",
    "ConfigParser",
    "IncludeStatement",
    "ParserDelegate",
    "ReferenceMaker",
]
