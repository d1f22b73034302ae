# The hub, without torch. docs/deployment.md says how to run it.
FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
ENV UV_PROJECT_ENVIRONMENT=/opt/roundhouse UV_PYTHON_DOWNLOADS=never
# The dependencies first, so that a change of code does not install them again.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY . .
RUN uv sync --locked --no-dev --no-editable

FROM python:3.13-slim
RUN useradd --system --create-home roundhouse && install -d -o roundhouse -m 700 /data
COPY --from=build /opt/roundhouse /opt/roundhouse
ENV PATH=/opt/roundhouse/bin:$PATH ROUNDHOUSE_HOME=/data
USER roundhouse
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["roundhouse"]
CMD ["serve", "--host", "0.0.0.0"]
