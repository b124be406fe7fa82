"""Sign-in through an OpenID Connect provider. It ends in a session, which is a token that expires."""
