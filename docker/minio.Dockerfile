# MinIO no longer publishes images. This is conda-forge's build, which the tests use too.
FROM mambaorg/micromamba:2
RUN micromamba install --yes --name base --channel conda-forge minio-server \
    && micromamba clean --all --yes \
    && mkdir -p /tmp/drive/sample
CMD ["minio", "server", "--quiet", "--address", ":9000", "/tmp/drive"]
