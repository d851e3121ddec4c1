"""Microsoft's emulator of Azure Blob Storage."""

import base64
import os
import shutil

from tests.support.s3_servers import BUCKET, S3Server

ACCOUNT, KEY = "account", base64.b64encode(b"a dummy key").decode()


def azurite_binary():
    return os.environ.get("SHARDWISE_TEST_AZURITE") or shutil.which("azurite-blob")


class Azurite(S3Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.address = f"http://127.0.0.1:{self._port}/{ACCOUNT}"
        self.options = {"endpoint": self.address, "account_name": ACCOUNT, "account_key": KEY}

    def _command(self):
        flags = "--silent --inMemoryPersistence --disableTelemetry --skipApiVersionCheck"
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self._port)]
        return [azurite_binary(), *flags.split(), *address], {
            "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"
        }

    def client(self):
        """Microsoft's, as an independent witness."""
        from azure.storage.blob import BlobServiceClient

        key = {"account_name": ACCOUNT, "account_key": KEY}
        return BlobServiceClient(self.address, key, retry_total=0)

    def _create_bucket(self, client):
        client.create_container(BUCKET)
