"""The FastAPI application: every route, behind the middleware and the error handlers."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.cluster.api.admin import admin_routes
from outrider.cluster.api.anthropic.routes import anthropic_routes
from outrider.cluster.api.http.errors import error_response
from outrider.cluster.api.http.middleware import add_middleware
from outrider.cluster.api.openai.routes import openai_routes
from outrider.cluster.api.responses.routes import responses_routes
from outrider.cluster.api.sglang import sglang_routes
from outrider.cluster.api.state import ApiState
from outrider.cluster.api.tokenize import tokenize_routes
from outrider.cluster.api.weight_updates import weight_update_routes


def create_app(api: ApiState) -> FastAPI:
    # FastAPI's documentation pages would make a browser load scripts from elsewhere.
    app = FastAPI(title="Outrider", docs_url=None, redoc_url=None)
    protocols = (openai_routes, responses_routes, anthropic_routes, sglang_routes)
    for routes in (*protocols, tokenize_routes, admin_routes, weight_update_routes):
        app.include_router(routes(api))
    add_middleware(app, api.config.settings, api.client.stats)

    @app.exception_handler(HTTPException)  # the middleware answers for all others
    async def handle_error(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    return app
