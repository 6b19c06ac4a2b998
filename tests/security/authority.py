"""A private CA, whose certificates are files."""

import trustme


class Authority:
    def __init__(self, directory):
        directory.mkdir()
        self._ca, self._directory = trustme.CA(), directory
        self.path = directory / "ca.pem"
        self._ca.cert_pem.write_to_path(self.path)

    def issue(self, name="127.0.0.1"):
        """The settings of a node that has this name."""
        issued = self._ca.issue_cert(name)
        cert, key = self._directory / f"{name}.pem", self._directory / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return {"tls_cert": cert, "tls_key": key}
