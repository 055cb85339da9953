"""lossd as a Ray Serve deployment, for the extra [ray]. Ray takes the place of the supervisor.

`deployment.app` builds the application, and `relay.add_services` tells Ray's gRPC proxy of its methods.
"""
