"""The page. `calls` answers it, in a browser too; `site` has its files; `server` serves both on loopback."""
