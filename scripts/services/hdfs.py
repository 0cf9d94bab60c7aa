"""A local HDFS: Apache Hadoop's own NameNode and one DataNode."""

import os
import subprocess
from pathlib import Path
from xml.sax.saxutils import escape

import requests

from monolith_torch.live.service import HOST, Service, free_port
from scripts.services.install import HADOOP, JAVA, class_path

LOGGING = """\
log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


class HdfsCluster(Service):
    """`url` is its hdfs:// address and `web_url` its webhdfs:// one."""

    def __init__(self, folder: Path, port: int | None = None, web_port: int | None = None) -> None:
        super().__init__(folder)
        self._web_address = f"{HOST}:{web_port or free_port()}"
        self.url = f"hdfs://{HOST}:{port or free_port()}"
        self.web_url = f"webhdfs://{self._web_address}"

    def admin(self, *arguments: str) -> None:
        """Run `hdfs dfsadmin`, as with "-safemode", "enter"."""
        command = [*self._java(), "org.apache.hadoop.hdfs.tools.DFSAdmin", *arguments]
        subprocess.run(command, check=True, capture_output=True)

    def _java(self) -> list[str]:
        jars = os.pathsep.join([str(self.folder / "conf"), class_path(HADOOP)])
        return [*JAVA, "-cp", jars, "--add-opens", "java.base/java.lang=ALL-UNNAMED"]

    def _launch(self) -> None:
        self._configure()
        java = self._java()
        name_node = "org.apache.hadoop.hdfs.server.namenode.NameNode"
        if not (self.folder / "data" / "dfs" / "name" / "current").exists():
            self._spawn("format", *java, name_node, "-format", "-force").wait()
        self._spawn("namenode", *java, name_node)
        self._spawn("datanode", *java, "org.apache.hadoop.hdfs.server.datanode.DataNode")
        self._wait_until(self._takes_writes)

    def _configure(self) -> None:
        settings = {
            "fs.defaultFS": self.url,
            "hadoop.tmp.dir": str(self.folder.absolute() / "data"),
            "ipc.client.connect.retry.interval": "200",
            "dfs.replication": "1",
            "dfs.permissions.enabled": "false",
            "dfs.namenode.safemode.extension": "0",
            "dfs.namenode.http-address": self._web_address,
            "dfs.datanode.hostname": HOST,
            "dfs.datanode.address": f"{HOST}:0",
            "dfs.datanode.http.address": f"{HOST}:0",
            "dfs.datanode.ipc.address": f"{HOST}:0",
        }
        folder = self.folder / "conf"
        for application in ("hdfs", "datanode", "static"):
            (folder / "webapps" / application).mkdir(parents=True, exist_ok=True)
        properties = "".join(
            f"<property><name>{name}</name><value>{escape(value)}</value></property>\n"
            for name, value in settings.items()
        )
        (folder / "hdfs-site.xml").write_text(f"<configuration>\n{properties}</configuration>\n")
        (folder / "log4j.properties").write_text(LOGGING)

    def _takes_writes(self) -> bool:
        try:
            with requests.Session() as session:
                session.trust_env = False
                query = "qry=Hadoop:service=NameNode,name=FSNamesystemState"
                beans = session.get(f"http://{self._web_address}/jmx?{query}", timeout=5).json()["beans"]
        except requests.RequestException:
            return False
        return any(bean["NumLiveDataNodes"] and bean["FSState"] == "Operational" for bean in beans)
