"""An open array or group: the state behind both the blocking and the asynchronous API."""
