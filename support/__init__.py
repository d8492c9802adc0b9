"""Plumbing that a reader of the loop can skip, but for records.py: what flows through it."""

from support._aliases import serve_aliases as _serve_aliases

# Import paths of an earlier release. Each gives the very module that it has moved to.
_MOVED = {
    "support.actions": "support.model.actions",
    "support.agent_host": "support.api.agent_host",
    "support.chat": "support.model.chat",
    "support.chat_protocol": "support.api.chat_protocol",
    "support.chat_server": "support.api.chat_server",
    "support.columns": "support.corpus.columns",
    "support.cpu": "support.model.cpu",
    "support.data": "support.corpus.splits",
    "support.encoder": "support.search.encoder",
    "support.endpoint": "support.api.endpoint",
    "support.files": "support.corpus.files",
    "support.footprint": "support.model.footprint",
    "support.index": "support.search.index",
    "support.layouts": "support.corpus.layouts",
    "support.models": "support.model.loading",
    "support.monitor": "support.run.monitor",
    "support.prose": "support.corpus.prose",
    "support.ranks": "support.model.ranks",
    "support.report": "support.run.report",
    "support.reranker": "support.search.reranker",
    "support.retrieve_client": "support.search.retrieve_client",
    "support.retrieve_server": "support.search.retrieve_server",
    "support.runs": "support.run.folders",
    "support.scores": "support.run.summaries",
    "support.serving": "support.sockets",
    "support.sources": "support.corpus.sources",
    "support.spans": "support.corpus.spans",
    "support.tiny": "support.model.tiny",
    "support.toy": "support.corpus.toy",
    "support.vectors": "support.search.vectors",
}

_serve_aliases(_MOVED.get)
