version: 1
disable_existing_loggers: false

handlers:
  console:
    class: kedro.logging.RichHandler
    rich_tracebacks: false

loggers:
  kedro: {level: WARNING}
  evenband: {level: INFO}

root:
  handlers: [console]
  level: WARNING
