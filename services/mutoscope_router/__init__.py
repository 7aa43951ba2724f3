"""The region router: pairs the gateways' offers with the workers' claims."""

from mutoscope_router.router import Router

serve = Router.run
