"""The playground: a page without a build step, and the one route that feeds it."""

from sfumato.server.playground.routes import router

__all__ = ["router"]
