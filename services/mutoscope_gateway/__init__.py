"""The gateway: admits each request, sees it through to one outcome, and answers its caller."""

from mutoscope_gateway.gateway import Gateway

serve = Gateway.run
