# docker build -f docker/Dockerfile -t shardwise:0.1.0 .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/shardwise && /opt/shardwise/bin/pip install --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/shardwise /opt/shardwise
ENV PATH=/opt/shardwise/bin:$PATH SHARDWISE_HOST=0.0.0.0 SHARDWISE_PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s \
    CMD ["python", "-c", "import http.client as h, os, ssl; at = '127.0.0.1', int(os.environ['SHARDWISE_PORT']); c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) if os.environ.get('SHARDWISE_TLS_CERT') else h.HTTPConnection(*at); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["shardwise"]
CMD ["serve"]
